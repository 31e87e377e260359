#include "vmm/base/state.h"

#include "tests/unit/unit.h"

struct record {
    uint64_t number;
    bool flag;
    char name[8];
};

static uint8_t encoded[256];
static size_t encoded_bytes;

static int code_record(struct state *state, uint32_t instance, uint32_t version,
                       struct record *record, struct vmm_error *err)
{
    struct codec *codec = state_begin(state, "TEST", instance, version);

    codec_u64(codec, &record->number);
    codec_bool(codec, &record->flag);
    codec_string(codec, record->name, sizeof(record->name));
    return state_end(state, err);
}

static int encode_two_records(UNUSED void **unused)
{
    struct state *state = state_new();
    struct vmm_error error;
    const void *data;

    assert_ok(code_record(state, 1, 2, &(struct record){11, true, "second"}, &error));
    assert_ok(code_record(state, 0, 1, &(struct record){10, false, "first"}, &error));
    assert_ok(state_encode(state, &data, &encoded_bytes, &error));
    memcpy(encoded, data, encoded_bytes);
    state_free(state);
    return 0;
}

static void sections_are_found_by_name_and_version(UNUSED void **unused)
{
    struct vmm_error error;
    struct record record;
    struct state *state;

    assert_ok(state_parse(encoded, encoded_bytes, &state, &error));
    assert_ok(code_record(state, 0, 2, &record, &error));
    assert_true(record.number == 10 && !record.flag);
    assert_string_equal(record.name, "first");
    assert_refused(state_check_all_read(state, &error), "TEST/1 is unknown");
    assert_refused(code_record(state, 1, 1, &record, &error), "use a newer vmm");
    assert_refused(code_record(state, 2, 1, &record, &error), "missing");
    assert_ok(code_record(state, 1, 2, &record, &error));
    assert_true(record.number == 11 && record.flag);
    assert_ok(state_check_all_read(state, &error));
    state_free(state);
}

static void every_truncation_and_bit_flip_is_refused(UNUSED void **unused)
{
    struct state *state;

    for (size_t length = 0; length < encoded_bytes; length++)
        assert_true(state_parse(encoded, length, &state, NULL) < 0);
    for (size_t bit = 0; bit < encoded_bytes * 8; bit++) {
        encoded[bit / 8] ^= 1 << bit % 8;
        assert_true(state_parse(encoded, encoded_bytes, &state, NULL) < 0);
        encoded[bit / 8] ^= 1 << bit % 8;
    }
}

static void a_string_cannot_overrun_its_field(UNUSED void **unused)
{
    struct codec codec = codec_reader("\4\0\0\0abcd", 8);
    struct vmm_error error;
    char text[4];

    codec_string(&codec, text, sizeof(text));
    assert_string_equal(text, "");
    assert_refused(codec_finish(&codec, "the name", &error), "out of range");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sections_are_found_by_name_and_version),
        cmocka_unit_test(every_truncation_and_bit_flip_is_refused),
        cmocka_unit_test(a_string_cannot_overrun_its_field),
    };

    return cmocka_run_group_tests(tests, encode_two_records, NULL);
}
