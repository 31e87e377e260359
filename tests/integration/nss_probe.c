/*
 * A name service module for test_names.py. It knows no names. Like Debian 13's myhostname, it makes
 * a system call that no control thread may, and it says on stderr what it was asked.
 */
#include <netdb.h>
#include <nss.h>
#include <pwd.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

nss_gethostbyname4_r _nss_probe_gethostbyname4_r; /* NOLINT: the C library chose these names */
nss_getpwnam_r _nss_probe_getpwnam_r;             /* NOLINT */

static enum nss_status probe(const char *name)
{
    prctl(PR_CAPBSET_READ, 0);
    dprintf(STDERR_FILENO, "asked for %s\n", name);
    while (!strcmp(name, "silent.test"))
        sleep(60);
    return NSS_STATUS_NOTFOUND;
}

#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN */
enum nss_status _nss_probe_gethostbyname4_r(const char *name, struct gaih_addrtuple **found,
                                            char *buffer, size_t bytes, int *code, int *host_code,
                                            int32_t *ttl)
{
    *host_code = HOST_NOT_FOUND;
    return probe(name);
}

enum nss_status _nss_probe_getpwnam_r(const char *name, struct passwd *found, char *buffer,
                                      size_t bytes, int *code)
{
    return probe(name);
}
/* NOLINTEND */
