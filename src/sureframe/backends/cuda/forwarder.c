// Catches NVDEC's decode errors, which neither FFmpeg nor DALI asks for.
//
// This library has the name of the driver's libnvcuvid. A device worker loads it first, so FFmpeg and DALI find it
// in the driver's place. It forwards every call, and asks for the status of each picture that is mapped.
//
// Sessions decode at once, so errors are counted by tag. A thread that calls FFmpeg sets its own tag. DALI decodes
// on threads of its own, so its tag travels in the high bits of the packets' timestamps.
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

// These two must match decode_errors.py.
enum { TAGS = 128, TAG_SHIFT = 24 };

// From CUresult, cuvidDecodeStatus and CUvideopacketflags.
enum { SYMBOL_NOT_FOUND = 302, NOT_SUPPORTED = 801 };
enum { STATUS_IN_PROGRESS = 1, STATUS_ERROR = 8 };
enum { PACKET_HAS_TIMESTAMP = 2 };

enum { MOST_STATUS_POLLS = 10000 };

// CUVIDGETDECODESTATUS.
typedef struct {
  int status;
  unsigned reserved[31];
  void *reserved_pointers[8];
} DecodeStatus;

// CUVIDSOURCEDATAPACKET.
typedef struct {
  unsigned long flags;
  unsigned long payload_size;
  const unsigned char *payload;
  long long timestamp;
} Packet;

// Every function takes at most six integers or pointers. Those travel in registers on x86-64 and Arm64, so one
// signature forwards them all.
typedef uintptr_t Word;
typedef int Function(Word, Word, Word, Word, Word, Word);

#define EACH_UNCHANGED(DO)       \
  DO(cuvidCreateDecoder)         \
  DO(cuvidCreateVideoParser)     \
  DO(cuvidCreateVideoSource)     \
  DO(cuvidCreateVideoSourceW)    \
  DO(cuvidCtxLock)               \
  DO(cuvidCtxLockCreate)         \
  DO(cuvidCtxLockDestroy)        \
  DO(cuvidCtxUnlock)             \
  DO(cuvidDecodePicture)         \
  DO(cuvidDestroyDecoder)        \
  DO(cuvidDestroyVideoParser)    \
  DO(cuvidDestroyVideoSource)    \
  DO(cuvidGetDecodeStatus)       \
  DO(cuvidGetDecoderCaps)        \
  DO(cuvidGetSourceAudioFormat)  \
  DO(cuvidGetSourceVideoFormat)  \
  DO(cuvidGetVideoSourceState)   \
  DO(cuvidReconfigureDecoder)    \
  DO(cuvidSetVideoSourceState)   \
  DO(cuvidUnmapVideoFrame64)

#define EACH(DO) EACH_UNCHANGED(DO) DO(cuvidMapVideoFrame64) DO(cuvidParseVideoData)

#define DECLARE(name) static Function *driver_##name;
EACH(DECLARE)

static atomic_uint errors[TAGS];
static _Thread_local unsigned thread_tag;

// Returns 0 if the driver's library is at that path.
int sureframe_forward_to(const char *path) {
  void *driver = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!driver) return 1;
#define LOOK_UP(name) driver_##name = (Function *)dlsym(driver, #name);
  EACH(LOOK_UP)
  return 0;
}

void sureframe_tag_thread(unsigned tag) { thread_tag = tag % TAGS; }

unsigned sureframe_errors(unsigned tag) { return errors[tag % TAGS]; }

static int call(Function *function, Word a, Word b, Word c, Word d, Word e, Word f) {
  return function ? function(a, b, c, d, e, f) : SYMBOL_NOT_FOUND;
}

#define FORWARD(name) \
  int name(Word a, Word b, Word c, Word d, Word e, Word f) { return call(driver_##name, a, b, c, d, e, f); }
EACH_UNCHANGED(FORWARD)

int cuvidParseVideoData(void *parser, Packet *packet) {
  // The parser's callbacks decode and map on this thread, before the call returns.
  if (packet && packet->flags & PACKET_HAS_TIMESTAMP) sureframe_tag_thread(packet->timestamp >> TAG_SHIFT);
  return call(driver_cuvidParseVideoData, (Word)parser, (Word)packet, 0, 0, 0, 0);
}

static int has_error(void *decoder, int picture) {
  const struct timespec pause = {.tv_nsec = 100000};
  for (int poll = 0; poll < MOST_STATUS_POLLS; poll++) {
    DecodeStatus found = {0};
    int result = call(driver_cuvidGetDecodeStatus, (Word)decoder, picture, (Word)&found, 0, 0, 0);
    // Many codecs and some GPUs have no status. The damage test finds that out, and keeps unchecked files away.
    if (result == NOT_SUPPORTED || result == SYMBOL_NOT_FOUND) return 0;
    if (result) return 1;
    if (found.status != STATUS_IN_PROGRESS) return found.status >= STATUS_ERROR;
    nanosleep(&pause, NULL);
  }
  return 1;
}

int cuvidMapVideoFrame64(void *decoder, int picture, void *pointer, void *pitch, void *options) {
  int result = call(driver_cuvidMapVideoFrame64, (Word)decoder, picture, (Word)pointer, (Word)pitch, (Word)options, 0);
  if (result == 0 && has_error(decoder, picture)) errors[thread_tag]++;
  return result;
}
