#include "guest/linux/command.h"

#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <limits.h>
#include <pwd.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "guest/linux/image.h"
#include "guest/linux/protocol.h"

#define STATUS_CANNOT_RUN 126
#define STATUS_NOT_FOUND  127

static char *next_word(char *word)
{
    return word + strlen(word) + 1;
}

bool command_parse(struct guest_command *command, char *words, size_t length, bool has_settings)
{
    char *at = words, *end = words + length;

    while (has_settings && at < end && *at)
        at = next_word(at);
    *command = (struct guest_command){has_settings ? words : "", at + has_settings, end};
    return command->arguments < end;
}

const char *command_setting(const struct guest_command *command, char kind)
{
    const char *value = NULL;

    for (char *word = command->settings; *word; word = next_word(word))
        if (*word == kind)
            value = word + 1;
    return value;
}

static _Noreturn void give_up(const char *what, const char *name, const char *why)
{
    dprintf(STDERR_FILENO, "%s %s: %s\n", what, name, why);
    _exit(STATUS_CANNOT_RUN);
}

static bool parse_id(const char *text, unsigned *id)
{
    char *end;
    unsigned long number = strtoul(text, &end, 10);

    *id = (unsigned)number;
    return *text >= '0' && *text <= '9' && !*end && number < UINT32_MAX;
}

/* These read the files themselves, since a static program has no name service. */
static const struct passwd *find_user(const char *name, unsigned *uid)
{
    FILE *file = fopen("/etc/passwd", "re");
    bool numeric = parse_id(name, uid);
    const struct passwd *user = NULL;

    while (file && (user = fgetpwent(file)) &&
           !(numeric ? user->pw_uid == *uid : !strcmp(user->pw_name, name)))
        continue;
    if (!user && !numeric)
        give_up("cannot become", name, "the guest's /etc/passwd has no such user");
    if (user)
        *uid = user->pw_uid;
    if (file)
        (void)fclose(file);
    return user;
}

static gid_t find_group(const char *name)
{
    unsigned gid;

    if (parse_id(name, &gid))
        return gid;

    FILE *file = fopen("/etc/group", "re");
    const struct group *group = NULL;

    while (file && (group = fgetgrent(file)) && strcmp(group->gr_name, name) != 0)
        continue;
    if (!group)
        give_up("cannot join", name, "the guest's /etc/group has no such group");
    (void)fclose(file);
    return group->gr_gid;
}

static size_t find_memberships(const char *user, gid_t groups[NGROUPS_MAX])
{
    FILE *file = fopen("/etc/group", "re");
    size_t count = 0;

    for (const struct group *group; file && (group = fgetgrent(file));)
        for (char **member = group->gr_mem; *member && count < NGROUPS_MAX; member++)
            if (!strcmp(*member, user))
                groups[count++] = group->gr_gid;
    if (file)
        (void)fclose(file);
    return count;
}

/* As in containers, a group that is named is the only one, and an unknown number's group is 0. */
static void become_user(const char *wish)
{
    static gid_t groups[NGROUPS_MAX];
    char *group = strdup(wish), *name = strsep(&group, ":");
    unsigned uid;

    if (!name)
        give_up("cannot become", wish, strerror(ENOMEM));

    const struct passwd *user = find_user(name, &uid);
    gid_t gid = user ? user->pw_gid : 0;
    size_t count = user && !group ? find_memberships(user->pw_name, groups) : 0;

    setenv("HOME", user ? user->pw_dir : "/", 1);
    if (group)
        gid = find_group(group);
    /* So that it can open /dev/stdout. */
    for (int fd = 0; fd < 3; fd++)
        if (fchown(fd, uid, (gid_t)-1))
            break;
    if (setgroups(count, groups) || setgid(gid) || setuid(uid))
        give_up("cannot become", wish, strerror(errno));
    free(name);
}

static void apply(char *settings)
{
    for (char *word = settings; *word; word = next_word(word)) {
        if (*word == AGENT_SET_VARIABLE)
            putenv(word + 1);
    }
}

static void enter(const struct guest_command *command)
{
    const char *folder = command_setting(command, AGENT_SET_FOLDER);

    if (folder && chdir(folder))
        give_up("cannot enter", folder, strerror(errno));
}

void command_become(const struct guest_command *command)
{
    bool own = image_busybox() >= 0 &&
               !strncmp(command->arguments, AGENT_OWN_PREFIX, strlen(AGENT_OWN_PREFIX));
    struct guest_command image = {.settings = own ? "" : image_settings()};
    const char *user = command_setting(command, AGENT_SET_USER);
    char **argv = calloc((size_t)(command->end - command->arguments) + 1, sizeof(*argv));
    size_t count = 0;

    enter(&image);
    enter(command);
    if (user || (user = command_setting(&image, AGENT_SET_USER)))
        become_user(user);
    apply(image.settings);
    apply(command->settings);
    if (argv) {
        for (char *word = command->arguments; word < command->end; word = next_word(word))
            argv[count++] = word;
        if (own)
            execveat(image_busybox(), "", argv, environ, AT_EMPTY_PATH);
        else
            execvp(command->arguments, argv);
    }

    int error = errno;

    dprintf(STDERR_FILENO, "%s: %s\n", command->arguments, strerror(error));
    _exit(error == ENOENT ? STATUS_NOT_FOUND : STATUS_CANNOT_RUN);
}
