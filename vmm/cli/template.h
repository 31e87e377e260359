/* An image's VM, saved once it has booted, so that later runs only have to restore it. */
#pragma once

#include "vmm/cli/image.h"

struct template
{
    char path[PATH_MAX]; /* empty if this VM has to boot */
};

/* Finds it, or makes it in a VM of its own. Before the monitor is set up. */
int template_prepare(struct template *template, const struct image_options *image,
                     struct host_options *host, struct vmm_error *err);

int template_restore(const struct template *template, struct vmm *vm, struct vmm_error *err);

/* Waits until a guest that is booting has its agent. */
int await_agent(struct vmm *vm, struct vmm_error *err);
