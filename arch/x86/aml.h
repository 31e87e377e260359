/* Writes ACPI tables and the little of ACPI Machine Language that describes devices. */
#pragma once

#include "vmm/base/codec.h"

/* A little-endian number of `size` bytes. */
void put_little(struct codec *out, uint64_t value, size_t size);

/* Without its NUL. */
void put_text(struct codec *out, const char *text);

/* Each of these begins something that aml_end() finishes. A `name` has four characters. */
size_t aml_scope(struct codec *out, const char *name);
size_t aml_device(struct codec *out, const char *name, const char *hardware_id);
size_t aml_method(struct codec *out, const char *name, uint8_t argument_count);
void aml_end(struct codec *out, size_t begun);

void aml_name_string(struct codec *out, const char *name, const char *value);
void aml_name_number(struct codec *out, const char *name, uint32_t value);
void aml_name_pair(struct codec *out, const char *name, uint32_t first, uint32_t second);
void aml_notify(struct codec *out, const char *name, uint8_t event);

/* What a device uses. Zeros are left out. */
struct aml_resources {
    struct {
        uint16_t first;
        uint8_t count;
    } ports[2];
    uint32_t mmio_gpa, mmio_bytes;
    uint32_t irq; /* edge-triggered */
};

void aml_resources(struct codec *out, const struct aml_resources *resources);
