#include "devices/generation.h"

#include "vmm/base/util.h"

#define ID_BYTES 16
/* An edge this recent may have missed the saved interrupt controller. A second one is harmless. */
#define RECENT_NS NS_PER_SEC

int generation_init(struct generation *generation, struct device_env *env, struct vmm_error *err)
{
    generation->stale = true;
    return env->attach(env, SLOT_GENERATION_ID, NULL, &generation->slot, err);
}

void generation_resume(struct generation *generation, struct device_env *env)
{
    uint8_t id[ID_BYTES];

    if (generation->stale && (random_bytes(id, sizeof(id)) ||
                              memory_write(env->memory, generation->slot->base, id, sizeof(id))))
        return;
    if (generation->notify) {
        event_signal(generation->slot->irq_fd);
        generation->notified_ns = monotonic_ns();
    }
    generation->stale = generation->notify = false;
}

int generation_code(struct generation *generation, struct state *state, struct vmm_error *err)
{
    struct codec *codec = state_begin(state, "GNID", 0, 1);
    bool notify = generation->notify ||
                  (generation->notified_ns && monotonic_ns() - generation->notified_ns < RECENT_NS);

    codec_bool(codec, &generation->stale);
    codec_bool(codec, codec->reading ? &generation->notify : &notify);
    return state_end(state, err);
}

void generation_wake(struct generation *generation, enum wake_reason wake)
{
    if (wake != WAKE_MIGRATED)
        generation->stale = generation->notify = true;
}
