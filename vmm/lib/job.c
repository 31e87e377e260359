/* The public calls that apply to any job. */
#include "vmm/machine/job.h"

#include "vmm/base/abi.h"
#include "vmm/base/util.h"

int vmm_job_get_status(struct vmm_job *job, struct vmm_job_status *theirs, struct vmm_error *err)
{
    struct vmm_job_status status;

    job_get_status(job, &status);
    return abi_export(theirs, &status, err);
}

int vmm_job_wait(struct vmm_job *job, int timeout_ms, struct vmm_error *err)
{
    return job_wait(job, deadline_after_ms(timeout_ms), err);
}

int vmm_job_cancel(struct vmm_job *job, struct vmm_error *err)
{
    return job_cancel(job, err);
}

void vmm_job_free(struct vmm_job *job)
{
    job_put(job);
}
