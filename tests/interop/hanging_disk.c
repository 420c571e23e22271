// Preloaded into a broker, it makes every sync hang for as long as the file named by HANGING_DISK exists.

#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static int sync_when_released(long call, int descriptor) {
    const char *flag = getenv("HANGING_DISK");
    while (flag != NULL && access(flag, F_OK) == 0) {
        usleep(10000);
    }
    return (int)syscall(call, descriptor);
}

int fsync(int descriptor) { return sync_when_released(SYS_fsync, descriptor); }

int fdatasync(int descriptor) { return sync_when_released(SYS_fdatasync, descriptor); }
