/*
 * CPU features as a set, in which more is always better: a host can run a guest whose features are
 * a subset of its own. A feature is a bit of CPUID or of IA32_ARCH_CAPABILITIES. Any thread.
 */
#pragma once

#include "arch/shortfall.h"

#define FEATURE_WORDS      23
#define FEATURE_COUNT      (32 * FEATURE_WORDS)
#define FEATURE_NAME_BYTES 32

struct cpuid_table;

struct features {
    uint32_t words[FEATURE_WORDS];
};

static inline bool features_have(const struct features *set, unsigned feature)
{
    return set->words[feature / 32] >> feature % 32 & 1;
}

struct features features_of(struct cpuid_table *table, uint64_t capabilities);

/* Takes all other features out of a CPU. */
void features_keep(const struct features *kept, struct cpuid_table *table, uint64_t *capabilities);

/* Whether a register (0 to 3 for EAX to EDX) is one of the words. */
bool features_cover(uint32_t leaf, uint32_t subleaf, unsigned reg);

/* From names with spaces between them. One that ends in `*` stands for all that begin so. */
struct features features_named(const char *names);

/*
 * Adds a feature by its name or its place, such as "cpuid.0x7.0.edx.4". False if it is neither. A
 * place outside the words adds nothing.
 */
bool features_add(struct features *set, const char *name);

/* Its name or, without one, its place. */
void feature_name(unsigned feature, char name[FEATURE_NAME_BYTES]);

void features_list_missing(const struct features *wanted, const struct features *offered,
                           struct shortfall *shortfall);
