/* The public calls for migration. */
#include "vmm/migrate/migrate.h"

#include "vmm/base/key.h"
#include "vmm/lib/handle.h"
#include "vmm/migrate/address.h"
#include "vmm/migrate/lookup.h"

/* The source's job looks a name up at every connection, and by then it is confined. */
static int prepare_for_name(const char *text, bool sandboxed, struct vmm_error *err)
{
    struct address address;

    if (!sandboxed || address_parse(text, &address, NULL) || !address.tcp ||
        !lookup_is_needed(address.name))
        return 0;
    return lookup_prepare(err);
}

int vmm_migrate(struct vmm *vm, const struct vmm_migrate *theirs, struct vmm_job **job,
                struct vmm_error *err)
{
    struct vmm_migrate options;
    int ret = abi_import(&options, theirs, err);

    if (job)
        *job = NULL;
    if (!ret)
        ret = prepare_for_name(options.address, machine_config(vm->machine)->sandbox, err);
    return ret ? ret : migrate_send(vm->machine, &options, job, err);
}

int vmm_receive(struct vmm *vm, const struct vmm_receive *theirs, struct vmm_job **job,
                struct vmm_error *err)
{
    struct vmm_receive options;
    int ret = abi_import(&options, theirs, err);

    if (job)
        *job = NULL;
    return ret ? ret : migrate_receive(vm->machine, &options, &vm->incoming, job, err);
}

int vmm_job_get_address(struct vmm_job *job, char *address, size_t capacity, struct vmm_error *err)
{
    return migrate_get_address(job, address, capacity, err);
}

int vmm_job_recover(struct vmm_job *job, const char *address, struct vmm_error *err)
{
    int ret = prepare_for_name(address, job_is_sandboxed(job), err);

    return ret ? ret : migrate_recover(job, address, err);
}

int vmm_keygen(const char *path, struct vmm_error *err)
{
    return path ? key_generate(path, err) : error_set(err, EINVAL, "give the path of a key file");
}
