#include "vmm/cli/user.h"

#include "vmm/cli/command.h"

#include <errno.h>
#include <grp.h>
#include <pwd.h>
#include <unistd.h>

int become_user(const char *name, bool for_good, struct vmm_error *err)
{
    const struct passwd *user = getpwnam(name);
    unsigned number = 0;

    if (!user && flag_number(NULL, name, &number, err))
        return fail(err, -ENOENT, "there is no user '%s'; give --user a name or a number", name);
    if (!user)
        user = getpwuid(number);

    uid_t uid = user ? user->pw_uid : number;
    gid_t gid = user ? user->pw_gid : number;

    if (uid == getuid() && uid == geteuid())
        return 0;
    if ((user ? initgroups(user->pw_name, gid) : setgroups(0, NULL)) || setresgid(gid, gid, gid) ||
        (for_good ? setresuid(uid, uid, uid) : seteuid(uid)))
        return fail_errno(err, "cannot become user %s (--user needs root)", name);
    return 0;
}
