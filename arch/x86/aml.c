/* Encodings from the ACPI 6.5 specification, sections 20.2 (AML) and 6.4 (resources). */
#include "arch/x86/aml.h"

#include <string.h>

#include "vmm/base/util.h"

#define OP_NAME    0x08
#define OP_BYTE    0x0a
#define OP_DWORD   0x0c
#define OP_STRING  0x0d
#define OP_SCOPE   0x10
#define OP_BUFFER  0x11
#define OP_PACKAGE 0x12
#define OP_METHOD  0x14
#define OP_PREFIX  0x5b
#define OP_DEVICE  0x82
#define OP_NOTIFY  0x86

#define RESOURCE_PORTS     0x47
#define RESOURCE_END       0x79
#define RESOURCE_MEMORY    0x86
#define RESOURCE_INTERRUPT 0x89
#define DECODES_16_BITS    0x01
#define READ_WRITE         0x01
#define CONSUMED_ON_EDGE   0x03

/* Lengths are always written in the two-byte form, which holds 12 bits. */
#define LENGTH_BYTES     2
#define LENGTH_FORM      0x40
#define MAX_LENGTH_BYTES 0xfff

void put_little(struct codec *out, uint64_t value, size_t size)
{
    codec_bytes(out, &value, size);
}

void put_text(struct codec *out, const char *text)
{
    codec_bytes(out, (char *)text, strlen(text));
}

static size_t begin(struct codec *out, uint8_t operation)
{
    put_little(out, operation, 1 + LENGTH_BYTES);
    return out->position - LENGTH_BYTES;
}

void aml_end(struct codec *out, size_t begun)
{
    size_t length = out->position - begun;

    if (codec_require(out, length <= MAX_LENGTH_BYTES, "a package is too long")) {
        out->data[begun] = LENGTH_FORM | (length & 0xf);
        out->data[begun + 1] = (uint8_t)(length >> 4);
    }
}

size_t aml_scope(struct codec *out, const char *name)
{
    size_t begun = begin(out, OP_SCOPE);

    put_text(out, name);
    return begun;
}

size_t aml_device(struct codec *out, const char *name, const char *hardware_id)
{
    size_t begun;

    put_little(out, OP_PREFIX, 1);
    begun = begin(out, OP_DEVICE);
    put_text(out, name);
    aml_name_string(out, "_HID", hardware_id);
    return begun;
}

size_t aml_method(struct codec *out, const char *name, uint8_t argument_count)
{
    size_t begun = begin(out, OP_METHOD);

    put_text(out, name);
    put_little(out, argument_count, 1);
    return begun;
}

static void put_name(struct codec *out, const char *name)
{
    put_little(out, OP_NAME, 1);
    put_text(out, name);
}

static void put_dword(struct codec *out, uint32_t value)
{
    put_little(out, OP_DWORD, 1);
    put_little(out, value, 4);
}

void aml_name_string(struct codec *out, const char *name, const char *value)
{
    put_name(out, name);
    put_little(out, OP_STRING, 1);
    put_text(out, value);
    put_little(out, 0, 1);
}

void aml_name_number(struct codec *out, const char *name, uint32_t value)
{
    put_name(out, name);
    put_dword(out, value);
}

void aml_name_pair(struct codec *out, const char *name, uint32_t first, uint32_t second)
{
    size_t begun;

    put_name(out, name);
    begun = begin(out, OP_PACKAGE);
    put_little(out, 2, 1);
    put_dword(out, first);
    put_dword(out, second);
    aml_end(out, begun);
}

void aml_notify(struct codec *out, const char *name, uint8_t event)
{
    put_little(out, OP_NOTIFY, 1);
    put_text(out, name);
    put_little(out, OP_BYTE, 1);
    put_little(out, event, 1);
}

static void put_descriptors(struct codec *out, const struct aml_resources *resources)
{
    for (size_t i = 0; i < ARRAY_SIZE(resources->ports) && resources->ports[i].count; i++) {
        put_little(out, RESOURCE_PORTS, 1);
        put_little(out, DECODES_16_BITS, 1);
        put_little(out, resources->ports[i].first, 2); /* the lowest base... */
        put_little(out, resources->ports[i].first, 2); /* ...and the highest */
        put_little(out, 1, 1);                         /* alignment */
        put_little(out, resources->ports[i].count, 1);
    }
    if (resources->mmio_bytes) {
        put_little(out, RESOURCE_MEMORY, 1);
        put_little(out, 9, 2); /* bytes that follow */
        put_little(out, READ_WRITE, 1);
        put_little(out, resources->mmio_gpa, 4);
        put_little(out, resources->mmio_bytes, 4);
    }
    if (resources->irq) {
        put_little(out, RESOURCE_INTERRUPT, 1);
        put_little(out, 6, 2); /* bytes that follow */
        put_little(out, CONSUMED_ON_EDGE, 1);
        put_little(out, 1, 1); /* lines */
        put_little(out, resources->irq, 4);
    }
    put_little(out, RESOURCE_END, 2);
}

void aml_resources(struct codec *out, const struct aml_resources *resources)
{
    uint8_t bytes[64];
    struct codec descriptors = codec_writer(bytes, sizeof(bytes));
    size_t begun;

    put_descriptors(&descriptors, resources);
    put_name(out, "_CRS");
    begun = begin(out, OP_BUFFER);
    put_dword(out, (uint32_t)descriptors.position);
    codec_bytes(out, bytes, descriptors.position);
    aml_end(out, begun);
}
