#include "vmm/base/key.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vmm/base/file.h"
#include "vmm/base/host.h"
#include "vmm/base/util.h"

#define KEY_DIGITS      (2 * (size_t)KEY_BYTES)
#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define WHITE_SPACE     " \t\r\n"

int key_generate(const char *path, struct vmm_error *err)
{
    uint8_t key[KEY_BYTES];
    char text[KEY_DIGITS + 1];
    int fd = host_open_path(path, O_WRONLY | O_CREAT | O_EXCL), ret;

    if (fd < 0 && errno == EEXIST)
        return error_set(err, EEXIST, "%s exists already; remove it or choose another name", path);
    if (fd < 0)
        return error_errno(err, "cannot create the key file %s", path);
    ret = random_bytes(key, sizeof(key));
    for (size_t i = 0; !ret && i < KEY_BYTES; i++)
        snprintf(text + 2 * i, 3, "%02x", key[i]);
    text[KEY_DIGITS] = '\n';
    if (!ret)
        ret = write_all(fd, text, sizeof(text));
    if (!ret && fsync(fd))
        ret = -errno;
    close_fd(&fd);
    explicit_bzero(key, sizeof(key));
    explicit_bzero(text, sizeof(text));
    if (ret)
        unlink(path);
    return ret ? error_code(err, ret, "cannot write the key file %s", path) : 0;
}

static unsigned digit_value(char digit)
{
    return (unsigned)(digit <= '9' ? digit - '0' : (digit | ('a' - 'A')) - 'a' + 10);
}

static bool parse_key(const char *text, uint8_t key[KEY_BYTES])
{
    if (!strncmp(text, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)))
        text += strlen(BYTE_ORDER_MARK);
    text += strspn(text, WHITE_SPACE);
    if (strspn(text, "0123456789abcdefABCDEF") != KEY_DIGITS)
        return false;
    for (size_t i = 0; i < KEY_BYTES; i++, text += 2)
        key[i] = (uint8_t)(digit_value(text[0]) << 4 | digit_value(text[1]));
    return !text[strspn(text, WHITE_SPACE)];
}

int key_read(const char *path, uint8_t key[KEY_BYTES], struct vmm_error *err)
{
    char text[256];
    int ret = read_text_file(path, text, sizeof(text));

    if (ret < 0)
        return error_code(err, ret, "cannot read the key file %s", path);
    ret = parse_key(text, key)
              ? 0
              : error_set(err, EINVAL,
                          "%s is not a key, which is %zu hexadecimal digits; make one with 'vmm "
                          "keygen'",
                          path, KEY_DIGITS);
    explicit_bzero(text, sizeof(text));
    return ret;
}
