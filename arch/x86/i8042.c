/* Enough of a keyboard controller to reset the machine and to press Ctrl-Alt-Del. */
#include <string.h>

#include "arch/x86/x86.h"

#define STATUS_OUTPUT_FULL 0x01
#define STATUS_READY       0x14 /* self-test passed, not locked */

#define CONTROL_INTERRUPT    0x01
#define CONTROL_KEYBOARD_OFF 0x10

#define READ_CONTROL  0x20
#define WRITE_CONTROL 0x60
#define TEST_MOUSE    0xa9
#define SELF_TEST     0xaa
#define TEST_KEYBOARD 0xab
#define READ_OUTPUT   0xd0
#define WRITE_OUTPUT  0xd1
#define MOUSE_LOOP    0xd3
#define WRITE_MOUSE   0xd4

#define SELF_TEST_PASSED 0x55
#define MOUSE_ABSENT     0x01
#define OUTPUT_A20_ON    0x03

#define KEYBOARD_IDENTIFY 0xf2
#define KEYBOARD_RESET    0xff

/* With the lock held. */
static void interrupt(struct vm *vm)
{
    const struct i8042 *i8042 = &vm->arch->i8042;

    if (!i8042->queued || !(i8042->control & CONTROL_INTERRUPT))
        return;
    kvm_ioctl(vm->fd, KVM_IRQ_LINE, (&(struct kvm_irq_level){{KEYBOARD_IRQ}, 1}), NULL);
    kvm_ioctl(vm->fd, KVM_IRQ_LINE, (&(struct kvm_irq_level){{KEYBOARD_IRQ}, 0}), NULL);
}

static bool send(struct i8042 *i8042, const void *bytes, size_t count)
{
    if (i8042->queued + count > sizeof(i8042->queue))
        return false;
    memcpy(i8042->queue + i8042->queued, bytes, count);
    i8042->queued += (uint32_t)count;
    return true;
}

static void send_byte(struct i8042 *i8042, uint8_t byte)
{
    send(i8042, &byte, 1);
}

static uint64_t data_read(void *opaque, uint64_t offset, unsigned size)
{
    struct vm *vm = opaque;
    struct i8042 *i8042 = &vm->arch->i8042;
    uint8_t byte = 0;

    (void)offset, (void)size;
    pthread_mutex_lock(&i8042->lock);
    if (i8042->queued) {
        byte = i8042->queue[0];
        memmove(i8042->queue, i8042->queue + 1, --i8042->queued);
        interrupt(vm);
    }
    pthread_mutex_unlock(&i8042->lock);
    return byte;
}

/* Each answer starts with an acknowledgement. */
static void keyboard_write(struct i8042 *i8042, uint8_t byte)
{
    if (byte == KEYBOARD_IDENTIFY)
        send(i8042, "\xfa\xab\x83", 3);
    else
        send(i8042, "\xfa\xaa", byte == KEYBOARD_RESET ? 2 : 1);
}

static void data_write(void *opaque, uint64_t offset, unsigned size, uint64_t value)
{
    struct vm *vm = opaque;
    struct i8042 *i8042 = &vm->arch->i8042;

    (void)offset, (void)size;
    pthread_mutex_lock(&i8042->lock);
    if (i8042->command == WRITE_CONTROL)
        i8042->control = (uint8_t)value;
    else if (i8042->command == MOUSE_LOOP) /* from the wrong port: a quick way to say "no mouse" */
        send_byte(i8042, (uint8_t)value);
    else if (!i8042->command)
        keyboard_write(i8042, (uint8_t)value);
    i8042->command = 0;
    interrupt(vm);
    pthread_mutex_unlock(&i8042->lock);
}

static uint64_t status_read(void *opaque, uint64_t offset, unsigned size)
{
    struct i8042 *i8042 = &((struct vm *)opaque)->arch->i8042;
    uint8_t status;

    (void)offset, (void)size;
    pthread_mutex_lock(&i8042->lock);
    status = STATUS_READY | (i8042->queued ? STATUS_OUTPUT_FULL : 0);
    pthread_mutex_unlock(&i8042->lock);
    return status;
}

static void run_command(struct i8042 *i8042, uint8_t command)
{
    i8042->command = 0;
    switch (command) {
    case READ_CONTROL:
        send_byte(i8042, i8042->control);
        break;
    case TEST_MOUSE:
        send_byte(i8042, MOUSE_ABSENT);
        break;
    case SELF_TEST:
        send_byte(i8042, SELF_TEST_PASSED);
        break;
    case TEST_KEYBOARD:
        send_byte(i8042, 0);
        break;
    case READ_OUTPUT:
        send_byte(i8042, OUTPUT_A20_ON);
        break;
    case WRITE_CONTROL:
    case WRITE_OUTPUT:
    case MOUSE_LOOP:
    case WRITE_MOUSE:
        i8042->command = command;
        break;
    default:
        break;
    }
}

static void command_write(void *opaque, uint64_t offset, unsigned size, uint64_t value)
{
    struct vm *vm = opaque;
    struct i8042 *i8042 = &vm->arch->i8042;

    (void)offset, (void)size;
    if (value == I8042_RESET) {
        platform_reset(vm);
        return;
    }
    pthread_mutex_lock(&i8042->lock);
    run_command(i8042, (uint8_t)value);
    pthread_mutex_unlock(&i8042->lock);
}

int i8042_init(struct vm *vm, struct vmm_error *err)
{
    const struct bus_handler data = {data_read, data_write, vm};
    const struct bus_handler command = {status_read, command_write, vm};
    int ret = bus_add(&vm->bus, BUS_PORT, I8042_DATA_PORT, 1, &data, err);

    /* Translation is off, so the guest expects scan code set 2. */
    vm->arch->i8042.control = CONTROL_KEYBOARD_OFF;
    pthread_mutex_init(&vm->arch->i8042.lock, NULL);
    return ret ? ret : bus_add(&vm->bus, BUS_PORT, I8042_COMMAND_PORT, 1, &command, err);
}

void i8042_code(struct i8042 *i8042, struct codec *codec)
{
    pthread_mutex_lock(&i8042->lock);
    codec_u8(codec, &i8042->control);
    codec_u8(codec, &i8042->command);
    codec_count(codec, &i8042->queued, sizeof(i8042->queue));
    codec_bytes(codec, i8042->queue, i8042->queued);
    pthread_mutex_unlock(&i8042->lock);
}

int arch_ctrl_alt_del(struct vm *vm, struct vmm_error *err)
{
    /* The three keys go down, and come up again. */
    static const uint8_t keys[] = {0x14, 0x11, 0xe0, 0x71, 0xe0, 0xf0,
                                   0x71, 0xf0, 0x11, 0xf0, 0x14};
    struct i8042 *i8042 = &vm->arch->i8042;
    int ret = 0;

    pthread_mutex_lock(&i8042->lock);
    if (!(i8042->control & CONTROL_INTERRUPT))
        ret = error_set(err, ENODEV,
                        "the guest has no keyboard driver running; its kernel needs "
                        "CONFIG_SERIO_I8042 and CONFIG_KEYBOARD_ATKBD");
    else if (!send(i8042, keys, sizeof(keys)))
        ret = error_set(err, EBUSY, "the guest has not read the last keys yet");
    interrupt(vm);
    pthread_mutex_unlock(&i8042->lock);
    return ret;
}
