#include "vmm/cli/copy.h"
#include "vmm/cli/exec.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

/*
 * If the operand is VM:PATH, cuts it in two and returns the path. A VM with a slash must be a
 * socket, so that "./a:b" is a file.
 */
static const char *guest_path(char *operand)
{
    struct stat status;

    for (char *colon = operand; (colon = strchr(colon, ':')); *colon++ = ':') {
        *colon = '\0';
        if (strchr(operand, '/') ? !stat(operand, &status) && S_ISSOCK(status.st_mode)
                                 : *operand != '\0')
            return colon + 1;
    }
    return NULL;
}

static int cp(int argc, char **argv)
{
    struct arguments arguments = parse_arguments(&cp_command, argc, argv, NULL);
    char *source = (char *)arguments.operands[0], *destination = (char *)arguments.operands[1];
    const char *from = guest_path(source), *to = guest_path(destination);
    struct inward_copy copy = {.source = source, .destination = to};
    struct vmm_error err;

    if (!from == !to)
        usage_error(&cp_command, "exactly one side must be VM:PATH, of a VM that is running; "
                                 "put ./ before a file whose name has a colon");
    if (from ? copy_from_guest(exec_remotely, source, from, destination, &err)
             : copy_begin(&copy, &err) || copy_finish(&copy, exec_remotely, destination, &err))
        return report_error(&err);
    return EXIT_SUCCESS;
}

const struct command cp_command = {
    .name = "cp",
    .usage = "PATH VM:PATH | VM:PATH PATH",
    .summary = "Copy a file or a folder into or out of a guest",
    .details = "A destination that is a folder gets the source under its own name.\n"
               "FOLDER/. means the folder's contents. Links are copied as links.",
    .min_operands = 2,
    .max_operands = 2,
    .run = cp,
};
