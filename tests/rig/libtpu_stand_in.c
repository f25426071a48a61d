/* A PJRT plugin that stands in for libtpu where the package index refuses the real one.

   It shows what environment reached the plugin through the real torch_xla or TorchTPU. It cannot
   show that libtpu would accept it. It does what libtpu was seen or reported to do at start-up:
   log its variables as flags, reject a bad host name or a wrong number of addresses, and fail on a
   fake chip. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The first fields of PJRT's C structures. An error is its own message. */
typedef struct { size_t size; void *extension; } Header;
typedef struct { Header header; const char *error, *message; size_t length; } MessageArgs;
typedef struct { Header header; const char *error; int code; } CodeArgs;
typedef struct { Header header, version; int major, minor; void *functions[512]; } Api;

static const char *either(const char *name, const char *older, const char *otherwise) {
    const char *value = getenv(name);
    if (!value || !*value) value = getenv(older);
    return value && *value ? value : otherwise;
}

static void log_flags(const char *addresses, const char *bounds) {
    char path[64];
    snprintf(path, sizeof path, "/tmp/tpu_logs/stand-in.INFO.0.%d", getpid());
    FILE *log = strcmp(either("TPU_LOG_DIR", "", ""), "disabled") ? fopen(path, "w") : NULL;
    if (!log) return;
    const char *flags[][2] = {
        {"slice_builder_worker_addresses", addresses},
        {"slice_builder_worker_port", either("TPU_PROCESS_PORT", "", "")},
        {"hal_included_devs", either("TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES", "")},
        {"host_bounds", bounds},
        {"chips_per_host_bounds",
         either("TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_CHIPS_PER_HOST_BOUNDS", "")},
    };
    int count = 0;
    for (; count < 5; count++)
        fprintf(log, "argv[%d]: '--deepsea_%s=%s'\n", count, flags[count][0], flags[count][1]);
    char *own = strdup(either("LIBTPU_INIT_ARGS", "", ""));
    for (char *flag = strtok(own, " "); flag; flag = strtok(NULL, " "))
        fprintf(log, "argv[%d]: '%s'\n", count++, flag);
    fclose(log);
}

static const char *initialize(void *args) {
    static char error[1024];
    const char *names = either("TPU_WORKER_HOSTNAMES", "", "localhost");
    const char *addresses = either("TPU_PROCESS_ADDRESSES", "", names);
    const char *bounds = either("TPU_PROCESS_BOUNDS", "TPU_HOST_BOUNDS", "1,1,1");
    log_flags(addresses, bounds);

    int side[] = {1, 1, 1, 1}, given = 1;
    sscanf(bounds, "%d,%d,%d,%d", side, side + 1, side + 2, side + 3);
    int expected = side[0] * side[1] * side[2] * side[3];
    for (const char *each = addresses; *each; each++) given += *each == ',';

    if (strchr(names, ' '))
        snprintf(error, sizeof error, "INVALID_ARGUMENT: Error: unexpected worker hostname '%s' "
                 "from env var TPU_WORKER_HOSTNAMES.", names);
    else if (given != expected)
        snprintf(error, sizeof error, "TPU initialization failed: Invalid "
                 "--deepsea_slice_builder_worker_addresses specified. "
                 "Expected %d worker addresses, got %d.", expected, given);
    else
        return "TPU initialization failed: the stand-in for libtpu opens no chip.";
    return error;
}

static void destroy(void *args) {}
static void message(MessageArgs *args) { args->length = strlen(args->message = args->error); }
static void *code(CodeArgs *args) { args->code = 2; /* UNKNOWN */ return NULL; }

const Api *GetPjrtApi(void) {
    static const Api api = {
        {sizeof(Api)}, {sizeof(Header) + 2 * sizeof(int)}, 0, 72,
        {destroy, message, code, initialize},
    };
    return &api;
}
