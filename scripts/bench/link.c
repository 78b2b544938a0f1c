// Preloaded into a rank, this counts the bytes that gloo sends, and can pace them as a slow link would.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <time.h>

#define PACKET 262144 // Larger writes are cut short, which a socket may always do.
#define CREDIT 0.002  // Seconds by which a sleep may overrun without a loss of bandwidth.

double link_rate; // In bytes per second. 0 is no limit.
long long link_sent;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static double busy_until;

static void pace(ssize_t bytes) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    double earliest = time.tv_sec + time.tv_nsec * 1e-9 - CREDIT;
    pthread_mutex_lock(&lock);
    link_sent += bytes;
    double until = busy_until = (busy_until > earliest ? busy_until : earliest) + (link_rate ? bytes / link_rate : 0);
    pthread_mutex_unlock(&lock);
    time = (struct timespec){(time_t)until, (long)((until - (time_t)until) * 1e9)};
    if (link_rate) clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, NULL);
}

ssize_t writev(int file, const struct iovec *parts, int count) {
    static ssize_t (*original)(int, const struct iovec *, int);
    if (!original) original = dlsym(RTLD_NEXT, "writev");
    struct stat status;
    if (count < 1 || fstat(file, &status) || !S_ISSOCK(status.st_mode)) return original(file, parts, count);

    struct iovec packet[count];
    size_t room = PACKET;
    for (int at = 0; at < count; at++) {
        packet[at] = parts[at];
        if (packet[at].iov_len > room) packet[at].iov_len = room;
        room -= packet[at].iov_len;
    }
    ssize_t written = original(file, packet, count);
    if (written > 0) pace(written);
    return written;
}
