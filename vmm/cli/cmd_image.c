#include "vmm/cli/image.h"

#include <stdlib.h>
#include <string.h>

static int image(int argc, char **argv)
{
    bool json = false;
    struct arguments arguments = parse_arguments(&image_command, argc, argv, &json);
    const char *verb = arguments.operands[0], *subject = arguments.operands[1];
    char name[PATH_MAX];
    struct vmm_error err;

    if (choice_index(subject ? "pull|rm" : "list", verb) < 0)
        usage_error(&image_command, "write 'list', 'pull IMAGE' or 'rm IMAGE'");
    if (!subject)
        return image_tool((const char *[]){"list", json ? "json" : "text", NULL}, &err)
                   ? report_error(&err)
                   : EXIT_SUCCESS;
    if (!strcmp(verb, "pull"))
        return image_fetch(&(struct image_options){.reference = subject, .pull = true}, &err)
                   ? report_error(&err)
                   : EXIT_SUCCESS;
    if (!image_tool((const char *[]){"rm", image_name(subject, name, &err) ? subject : name, NULL},
                    &err))
        return EXIT_SUCCESS;
    fail(&err, err.code, "cannot remove %s: %s", subject, err.message);
    return report_error(&err);
}

const struct command image_command = {
    .name = "image",
    .usage = "list [--json] | pull IMAGE | rm IMAGE",
    .summary = "Show, fill or trim the cache of container images",
    .details = "IMAGE is as for 'vmm run --image' or, for rm, the digest that the list shows.",
    .flags = json_flags,
    .min_operands = 1,
    .max_operands = 2,
    .run = image,
};
