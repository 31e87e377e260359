/* vmm-store: all that knows a store's format and its network. docs/store.md has its arguments. */
#include <getopt.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/util.h"
#include "vmm/store/cache.h"
#include "vmm/store/verbs.h"

#define DEFAULT_LEASE_MS 20000
#define MIN_LEASE_MS     200
#define LINK             STDIN_FILENO
#define EXIT_USAGE       2

static const struct verb {
    const char *name;
    int (*serve)(struct store *store, int link);
    int (*print)(struct store *store, bool json, struct vmm_error *err);
} verbs[] = {
    {"save", serve_save, NULL},
    {"restore", serve_restore, NULL},
    {"home", serve_home, NULL},
    {"list", NULL, store_print_list},
    {"verify", NULL, store_verify},
    {"gc", NULL, store_collect},
    {"rm", NULL, NULL},
};

static _Noreturn void usage(void)
{
    fputs("usage: vmm-store [--key FILE] [--lease MS] [--no-prefetch] [--json] VERB STORE[/NAME]\n"
          "It is run by vmm; see 'vmm store --help'.\n",
          stderr);
    exit(EXIT_USAGE);
}

int main(int argc, char **argv)
{
    static const struct option flags[] = {{"key", true, NULL, 'k'},
                                          {"lease", true, NULL, 'l'},
                                          {"no-prefetch", false, NULL, 'n'},
                                          {"json", false, NULL, 'j'},
                                          {0}};
    static struct store store = {.lease_ms = DEFAULT_LEASE_MS, .prefetch = true};
    const struct verb *verb = verbs;
    const char *key_file = NULL;
    struct vmm_error err;
    bool json = false;

    for (int letter; (letter = getopt_long(argc, argv, "", flags, NULL)) != -1;) {
        if (letter == '?')
            usage();
        key_file = letter == 'k' ? optarg : key_file;
        store.lease_ms = letter == 'l' ? strtoull(optarg, NULL, 10) : store.lease_ms;
        store.prefetch &= letter != 'n';
        json |= letter == 'j';
    }
    while (optind + 2 == argc && verb < verbs + ARRAY_SIZE(verbs) &&
           strcmp(verb->name, argv[optind]) != 0)
        verb++;
    if (optind + 2 != argc || verb == verbs + ARRAY_SIZE(verbs))
        usage();

    int ret = -EINVAL;

    if (store.lease_ms < MIN_LEASE_MS || store.lease_ms > MAX_LEASE_MS)
        error_set(&err, EINVAL, "--lease must be from 200ms to 1h");
    else
        ret = store_open(&store, argv[optind + 1], !verb->print, key_file, &err);

    if (!ret && verb->serve && store_is_remote(&store))
        ret = cache_open(&err);
    (void)signal(SIGPIPE, SIG_IGN);
    if (verb->serve) {
        /* It ends with its link. A signal to the whole group is the monitor's to act on. */
        (void)signal(SIGINT, SIG_IGN);
        (void)signal(SIGTERM, SIG_IGN);
        (void)signal(SIGHUP, SIG_IGN);
        if (ret)
            store_send_text(LINK, STORE_FAILED, ret, err.message);
        /* Threads may still be in the libraries that exit() would take down. */
        _exit(ret || verb->serve(&store, LINK) ? EXIT_FAILURE : EXIT_SUCCESS);
    }
    if (!ret)
        ret = verb->print ? verb->print(&store, json, &err) : store_remove(&store, &err);
    if (ret)
        fprintf(stderr, "vmm: %s\n", err.message);
    return ret ? EXIT_FAILURE : EXIT_SUCCESS;
}
