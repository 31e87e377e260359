/* The metadata service, for what a real guest's TCP seldom does. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/unit/metadata_link.h"
#include "tests/unit/unit.h"
#include "vmm/base/util.h"

static struct metadata_spec spec;
static struct metadata *service;
static json_t *document;
static struct link_stream stream;
static struct link_frame frame;
static char answer[16384];

static void put(uint8_t flags, const char *text)
{
    metadata_take(service, (uint8_t *)&frame,
                  link_frame(&frame, &stream, flags, text, strlen(text)));
}

static uint8_t next_flags(void)
{
    return link_receive(service, &stream, &frame) < 0 ? 0 : frame.tcp.th_flags;
}

static void call(uint16_t port)
{
    stream = (struct link_stream){.port = port, .window = 1000, .next = UINT32_MAX - 5};
    put(TH_SYN, "");
    assert_int_equal(next_flags(), TH_SYN | TH_ACK);
    put(TH_ACK, "");
}

/* Everything that comes back. */
static const char *send_text(const char *text)
{
    size_t length = 0;

    put(TH_ACK, text);
    for (ssize_t got; (got = link_receive(service, &stream, &frame)) >= 0; put(TH_ACK, "")) {
        assert_true(length + (size_t)got < sizeof(answer));
        memcpy(answer + length, frame.data, (size_t)got);
        length += (size_t)got;
    }
    answer[length] = '\0';
    return answer;
}

/* The status, a space and the body. */
static const char *ask(const char *method, const char *path, const char *headers)
{
    static char text[sizeof(answer)];

    snprintf(text, sizeof(text), "%s %s HTTP/1.1\r\n%s\r\n", method, path, headers);

    const char *body = strstr(send_text(text), "\r\n\r\n");

    assert_non_null(body);
    snprintf(text, sizeof(text), "%.4s%s", answer + strlen("HTTP/1.1 "), body + 4);
    return text;
}

#define assert_status(text, status) assert_memory_equal(text, #status, 3)
#define WANT_JSON                   "Accept: application/json\r\n"

static int start(UNUSED void **state)
{
    spec = (struct metadata_spec){.address = SERVICE_ADDRESS};
    document = json_pack("{s{ss s{} si s[ss] ss}}", "a", "z", "1\r\n\"2\"", "o", "n", 7, "l", "x",
                         "y", "p/~", "odd");
    service = metadata_create(&spec, &document);
    call(1000);
    return 0;
}

static int stop(UNUSED void **state)
{
    metadata_destroy(service);
    json_decref(document);
    return 0;
}

static void values_come_as_text_or_as_json(UNUSED void **state)
{
    assert_string_equal(ask("GET", "/", ""), "200 a/");
    assert_string_equal(ask("GET", "//a/", ""), "200 l\nn\no/\np/~\nz");
    assert_string_equal(ask("GET", "/a/z", ""), "200 1\r\n\"2\"");
    assert_string_equal(ask("GET", "/a/z", WANT_JSON), "200 \"1\\r\\n\\\"2\\\"\"");
    assert_string_equal(ask("GET", "http://host/a/l/1", ""), "200 y");
    assert_string_equal(ask("GET", "/a/p~1~0", ""), "200 odd");
    assert_string_equal(ask("GET", "/a/n", WANT_JSON), "200 7");
    assert_status(ask("GET", "/a/n", ""), 501);
    assert_status(ask("GET", "/a/l/2", ""), 404);
    spec.only_text = true;
    assert_string_equal(ask("GET", "/a/l/0", WANT_JSON), "200 x");
    assert_status(ask("POST", "/a", ""), 405);
}

static void version_2_needs_a_current_token(UNUSED void **state)
{
    const char *path = "/latest/api/token";
    char header[96];

    spec.needs_token = true;
    assert_status(ask("GET", "/", ""), 401);
    assert_status(ask("GET", "/", "X-metadata-token: \r\n"), 401);
    assert_status(ask("PUT", path, ""), 400);
    assert_status(ask("PUT", path, "X-metadata-token-ttl-seconds: 21601\r\n"), 400);
    assert_status(ask("PUT", path, "X-metadata-token-ttl-seconds: 9\r\nX-Forwarded-For: a\r\n"),
                  400);
    assert_status(ask("PUT", "/a", "X-metadata-token-ttl-seconds: 9\r\n"), 404);
    snprintf(header, sizeof(header), "X-aws-ec2-metadata-token: %.40s\r\n",
             ask("PUT", path, "x-metadata-token-ttl-seconds: 600\r\n") + 4);
    assert_string_equal(ask("GET", "/", header), "200 a/");
    snprintf(header, sizeof(header), "X-metadata-token: %.40s\r\n",
             ask("PUT", path, "X-aws-ec2-metadata-token-ttl-seconds: 1\r\n") + 4);
    sleep(1);
    assert_status(ask("GET", "/", header), 401);
}

static void requests_may_be_split_or_joined_but_not_endless(UNUSED void **state)
{
    char filler[2001] = "";

    assert_string_equal(send_text("GET /a/l/0 HT"), "");
    send_text("TP/1.1\r\n\r\nGET /a/l/1 HTTP/1.1\r\n\r\n");
    assert_non_null(strstr(answer, "\r\n\r\nxHTTP/1.1 200"));
    assert_string_equal(strrchr(answer, '\n'), "\ny");
    memset(filler, 'a', sizeof(filler) - 1);
    assert_string_equal(send_text(filler), "");
    assert_non_null(strstr(send_text(filler), "400 Bad Request\r\nConnection: close"));
}

static void a_long_answer_keeps_to_the_window_and_is_sent_again(UNUSED void **state)
{
    char value[10001] = "";
    uint32_t first = stream.expected;

    memset(value, 'v', sizeof(value) - 1);
    json_object_set_new(document, "long", json_string(value));
    put(TH_ACK, "GET /long HTTP/1.1\r\n\r\n");
    while (next_flags())
        assert_int_equal(frame.ip.ttl, 1);
    assert_int_equal(stream.expected - first, stream.window);

    while (monotonic_ns() < metadata_deadline_ns(service))
        usleep(10000);
    stream.expected = first;
    assert_string_equal(strrchr(send_text(""), '\n') + 1, value);
    assert_true(metadata_deadline_ns(service) == DEADLINE_NEVER);
}

static void the_quietest_of_too_many_connections_is_reset(UNUSED void **state)
{
    struct link_stream first = stream;

    for (uint16_t port = 1; port <= 30; port++)
        call(port);
    assert_int_equal(next_flags(), TH_RST | TH_ACK);
    assert_int_equal(ntohs(frame.tcp.th_dport), first.port);
    assert_string_equal(ask("GET", "/", ""), "200 a/");
    stream = first;
    put(TH_ACK, "GET");
    assert_int_equal(next_flags(), TH_RST | TH_ACK);
}

#define service_test(name) cmocka_unit_test_setup_teardown(name, start, stop)

int main(void)
{
    const struct CMUnitTest tests[] = {
        service_test(values_come_as_text_or_as_json),
        service_test(version_2_needs_a_current_token),
        service_test(requests_may_be_split_or_joined_but_not_endless),
        service_test(a_long_answer_keeps_to_the_window_and_is_sent_again),
        service_test(the_quietest_of_too_many_connections_is_reset),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
