// Preloaded into a broker, it makes each sync of a file take as long as its new bytes would at SLOW_DISK_RATE a second.

#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#define DESCRIPTORS 4096

static atomic_long unsynced[DESCRIPTORS];

ssize_t pwrite64(int descriptor, const void *bytes, size_t size, off64_t offset) {
    unsynced[descriptor % DESCRIPTORS] += (long)size;
    return syscall(SYS_pwrite64, descriptor, bytes, size, offset);
}

int fdatasync(int descriptor) {
    long size = atomic_exchange(&unsynced[descriptor % DESCRIPTORS], 0);
    usleep((useconds_t)(size * 1000000 / atol(getenv("SLOW_DISK_RATE"))));
    return (int)syscall(SYS_fdatasync, descriptor);
}
