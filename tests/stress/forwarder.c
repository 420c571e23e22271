// Joins TUN devices into a network that delays and drops IP packets, so that the kernel needs no netem.
//
// Usage: forwarder NODES DELAY_US LOSS_PPM
//
// It makes the devices peer1 to peerN, prints a line, and passes each packet to the device whose number is the last byte
// of its destination address. Each byte on standard input names the node to cut off, or none if it is 0. It ends with
// that input.

#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <netinet/ip.h>
#include <poll.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

enum { NODES_MAX = 9, MTU = 1500, WAITING_MAX = 1 << 15, READS_AT_ONCE = 64 };

struct packet {
    int64_t due;
    int to, size;
    _Alignas(struct iphdr) char bytes[MTU];
};

// All packets have the same delay, so this ring is in the order in which they are due.
static struct packet waiting[WAITING_MAX];
static size_t first, count;

// The first is standard input, so a node's device is at its number.
static struct pollfd inputs[1 + NODES_MAX];
static int nodes, loss_ppm, cut_off;
static int64_t delay_ns;

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static int make_device(int node) {
    struct ifreq request = {.ifr_flags = IFF_TUN | IFF_NO_PI};
    snprintf(request.ifr_name, IFNAMSIZ, "peer%d", node);
    int device = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    if (device < 0 || ioctl(device, TUNSETIFF, &request) < 0) err(1, "cannot make a TUN device");
    return device;
}

static void receive(int from) {
    for (int reads = 0; reads < READS_AT_ONCE && count < WAITING_MAX; reads++) {
        struct packet *packet = &waiting[(first + count) % WAITING_MAX];
        packet->size = read(inputs[from].fd, packet->bytes, MTU);
        if (packet->size < (int)sizeof(struct iphdr)) return;
        struct iphdr *header = (struct iphdr *)packet->bytes;
        packet->to = ntohl(header->daddr) & 0xff;
        packet->due = now() + delay_ns;
        int has_route = header->version == 4 && packet->to >= 1 && packet->to <= nodes;
        int is_lost = from == cut_off || packet->to == cut_off || random() % 1000000 < loss_ppm;
        if (has_route && !is_lost) count++;
    }
}

static void send_due(void) {
    for (int64_t time = now(); count > 0 && waiting[first].due <= time; count--) {
        struct packet *packet = &waiting[first];
        // A device refuses packets until it is up, which is only more loss.
        (void)!write(inputs[packet->to].fd, packet->bytes, packet->size);
        first = (first + 1) % WAITING_MAX;
    }
    if (count == 0) first = 0;
}

int main(int argc, char **argv) {
    if (argc != 4 || (nodes = atoi(argv[1])) < 1 || nodes > NODES_MAX) errx(2, "usage: NODES DELAY_US LOSS_PPM");
    delay_ns = atoll(argv[2]) * 1000;
    loss_ppm = atoi(argv[3]);
    prctl(PR_SET_TIMERSLACK, 1000);
    for (int index = 0; index <= nodes; index++) {
        inputs[index] = (struct pollfd){.fd = index == 0 ? STDIN_FILENO : make_device(index), .events = POLLIN};
    }
    puts("ready");
    fflush(stdout);

    for (;;) {
        int64_t wait_ns = count > 0 ? waiting[first].due - now() : 1000000000;
        if (wait_ns < 0) wait_ns = 0;
        struct timespec wait = {wait_ns / 1000000000, wait_ns % 1000000000};
        if (ppoll(inputs, 1 + nodes, &wait, NULL) < 0) err(1, "poll");
        if (inputs[0].revents) {
            unsigned char node;
            if (read(STDIN_FILENO, &node, 1) != 1) return 0;
            cut_off = node;
        }
        for (int node = 1; node <= nodes; node++) {
            if (inputs[node].revents) receive(node);
        }
        send_due();
    }
}
