/* The user of --user. */
#pragma once

#include <libvmm.h>

/*
 * A number needs no entry in the user database, and is then the group too. Unless `for_good`,
 * seteuid(0) can undo it.
 */
int become_user(const char *name, bool for_good, struct vmm_error *err);
