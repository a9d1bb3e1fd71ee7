// A stand-in for libcuda and libnvcuvid, enough for FFmpeg's CUDA hwaccel and for sureframe's own calls.
// Device memory is host memory. It decodes nothing: it looks each picture up by a hash of its bitstream and of the
// pictures that it depends on, and waits as long as an engine would. A picture that it never learnt counts as
// damaged. __init__.py builds and controls it.
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include <ffnvcodec/dynlink_cuda.h>
#include <ffnvcodec/dynlink_cuviddec.h>

enum { MAX_SURFACES = 32, MAX_ENGINES = 16, MAX_PROCESSES = 256, PAGE = 4096, IPC_PAGE = 2 << 20 };
enum { HANG = -1, INVALID_VALUE = 1, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, ILLEGAL_ADDRESS = 700 };
enum { NOT_SUPPORTED = 801 };

// All processes map this from $STANDIN_FOLDER/state. It must match State in __init__.py.
static struct {
  long gpus, engines, fps_1080p, create_ms, missing_codecs, compute_mode, mps, reports_status;
  long decoders_created, pictures_decoded, pictures_mapped, errors_reported, imports, process_count;
  long fault_code, faults_left;
  char fault_call[32];
  struct Process { long pid, gpus_used, bytes, peak_bytes, context_flags; } processes[MAX_PROCESSES];
} *state;

// While this is set, a mapped picture starts with its key, and nothing waits, fails or is counted.
int is_recording;

typedef struct {
  CUVIDDECODECREATEINFO info;
  unsigned pitch;
  long bytes;
  uint8_t *mapped;
  uint64_t key[MAX_SURFACES], chain;
  int is_unknown[MAX_SURFACES];
  double ready_at[MAX_SURFACES], busy_until;
} Decoder;

typedef struct { long pid, descriptor, size; } Allocation;
typedef union { Allocation allocation; char bytes[64]; } IpcHandle;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static double engine_free_at[MAX_ENGINES];
static struct Process *self;
static int is_initialised, sticky_error;
static __thread void *contexts[16];
static __thread int depth;

__attribute__((constructor)) static void map_state(void) {
  char path[4096];
  snprintf(path, sizeof path, "%s/state", getenv("STANDIN_FOLDER"));
  int file = open(path, O_RDWR);
  state = mmap(NULL, sizeof *state, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
}

static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + t.tv_nsec / 1e9;
}

static void sleep_until(double when) {
  struct timespec t = {(time_t)when, (long)((when - (time_t)when) * 1e9)};
  if (!is_recording) clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &t, NULL);
}

static int injected(const char *call) {
  if (is_recording) return 0;
  if (sticky_error) return sticky_error;
  if (strcmp(call, state->fault_call) || __sync_fetch_and_sub(&state->faults_left, 1) <= 0) return 0;
  int code = state->fault_code;
  while (code == HANG) pause();
  if (code == ILLEGAL_ADDRESS) sticky_error = code;
  return code;
}

#define MAY_FAIL() do { int code = injected(__func__); if (code) return code; } while (0)
#define NEEDS_CONTEXT() do { if (!depth) return INVALID_CONTEXT; MAY_FAIL(); } while (0)

static void count(long *counter) { if (!is_recording) __sync_fetch_and_add(counter, 1); }

static void account(long bytes, long gpus) {
  pthread_mutex_lock(&lock);
  if (!self || self->pid != getpid()) {
    self = &state->processes[__sync_fetch_and_add(&state->process_count, 1) % MAX_PROCESSES];
    *self = (struct Process){getpid()};
  }
  self->gpus_used |= is_recording ? 0 : gpus;
  if ((self->bytes += bytes) > self->peak_bytes) self->peak_bytes = self->bytes;
  pthread_mutex_unlock(&lock);
}

// Devices and contexts

int cuInit(unsigned flags) { MAY_FAIL(); is_initialised = !is_recording || is_initialised; return 0; }
int cuDeviceGetCount(int *count) { *count = state->gpus; return is_initialised || is_recording ? 0 : 3; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return ordinal < state->gpus ? 0 : INVALID_DEVICE; }
int cuDeviceGetName(char *name, int length, int device) { snprintf(name, length, "Stand-in"); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = 80L << 30; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT ? 512
           : attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_MODE    ? state->compute_mode
           : attribute == 133 /* MPS_ENABLED */               ? state->mps
                                                              : 0;
  return 0;
}
int cuDevicePrimaryCtxSetFlags_v2(int device, unsigned flags) {
  account(0, 0);
  if (!self->gpus_used) self->context_flags = flags;
  return 0;
}
int cuDevicePrimaryCtxRetain(void **context, int device) {
  MAY_FAIL();
  account(0, 1L << device);
  *context = (void *)(1L + device);
  return 0;
}
int cuCtxPushCurrent_v2(void *context) { contexts[depth++] = context; return context ? 0 : INVALID_CONTEXT; }
int cuCtxPopCurrent_v2(void **context) { return depth ? (*context = contexts[--depth], 0) : INVALID_CONTEXT; }
int cuCtxGetCurrent(void **context) { *context = depth ? contexts[depth - 1] : NULL; return 0; }
int cuCtxSynchronize(void) { NEEDS_CONTEXT(); return 0; }

static const struct { int code; const char *name, *text; } errors[] = {
    {INVALID_VALUE, "CUDA_ERROR_INVALID_VALUE", "invalid argument"},
    {2, "CUDA_ERROR_OUT_OF_MEMORY", "out of memory"},
    {100, "CUDA_ERROR_NO_DEVICE", "no CUDA-capable device is detected"},
    {INVALID_CONTEXT, "CUDA_ERROR_INVALID_CONTEXT", "invalid device context"},
    {ILLEGAL_ADDRESS, "CUDA_ERROR_ILLEGAL_ADDRESS", "an illegal memory access was encountered"},
    {801, "CUDA_ERROR_NOT_SUPPORTED", "operation not supported"},
    {0, "CUDA_ERROR_UNKNOWN", "unknown error"},
};
static int error_row(int code) {
  int row = 0;
  while (errors[row].code && errors[row].code != code) row++;
  return row;
}
int cuGetErrorName(int code, const char **name) { *name = errors[error_row(code)].name; return 0; }
int cuGetErrorString(int code, const char **text) { *text = errors[error_row(code)].text; return 0; }

// Memory. A page before each allocation describes it. Only whole IPC pages can be shared.

int cuMemAlloc_v2(CUdeviceptr *pointer, size_t size) {
  NEEDS_CONTEXT();
  int file = size % IPC_PAGE ? -1 : memfd_create("device", MFD_CLOEXEC);
  if (file >= 0 && ftruncate(file, PAGE + size)) return 2;
  int flags = file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
  Allocation *head = mmap(NULL, PAGE + size, PROT_READ | PROT_WRITE, flags, file, 0);
  *head = (Allocation){getpid(), file, size};
  account(size, 0);
  *pointer = (CUdeviceptr)head + PAGE;
  return 0;
}

int cuMemFree_v2(CUdeviceptr pointer) {
  Allocation head = *(Allocation *)(pointer - PAGE);
  munmap((void *)(pointer - PAGE), PAGE + head.size);
  if (head.descriptor >= 0) close(head.descriptor);
  account(-head.size, 0);
  return 0;
}

int cuIpcGetMemHandle(IpcHandle *handle, CUdeviceptr pointer) {
  NEEDS_CONTEXT();
  handle->allocation = *(Allocation *)(pointer - PAGE);
  return handle->allocation.descriptor < 0 ? INVALID_VALUE : 0;
}

int cuIpcOpenMemHandle_v2(CUdeviceptr *pointer, IpcHandle handle, unsigned flags) {
  NEEDS_CONTEXT();
  char path[64];
  snprintf(path, sizeof path, "/proc/%ld/fd/%ld", handle.allocation.pid, handle.allocation.descriptor);
  int file = handle.allocation.pid == getpid() ? -1 : open(path, O_RDWR);
  if (file < 0) return INVALID_CONTEXT;
  *pointer = (CUdeviceptr)mmap(NULL, PAGE + handle.allocation.size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) + PAGE;
  close(file);
  count(&state->imports);
  return 0;
}

int cuMemcpy2DAsync_v2(const CUDA_MEMCPY2D *copy, void *stream) {
  NEEDS_CONTEXT();
  const char *from = copy->srcMemoryType == CU_MEMORYTYPE_HOST ? copy->srcHost : (void *)copy->srcDevice;
  char *to = copy->dstMemoryType == CU_MEMORYTYPE_HOST ? copy->dstHost : (void *)copy->dstDevice;
  for (size_t row = 0; row < copy->Height; row++)
    memcpy(to + row * copy->dstPitch, from + (copy->srcY + row) * copy->srcPitch, copy->WidthInBytes);
  return 0;
}

// Decoders

static int is_missing(int codec) { return !is_recording && state->missing_codecs >> codec & 1; }

int cuvidGetDecoderCaps(CUVIDDECODECAPS *caps) {
  NEEDS_CONTEXT();
  caps->bIsSupported = !is_missing(caps->eCodecType) && caps->eChromaFormat == cudaVideoChromaFormat_420;
  caps->nNumNVDECs = state->engines;
  caps->nMinWidth = 48, caps->nMinHeight = 16, caps->nMaxWidth = caps->nMaxHeight = 4096;
  caps->nMaxMBCount = 65536, caps->nOutputFormatMask = 0xff;
  return 0;
}

int cuvidCreateDecoder(Decoder **handle, CUVIDDECODECREATEINFO *info) {
  NEEDS_CONTEXT();
  if (is_missing(info->CodecType) || info->ulNumDecodeSurfaces > MAX_SURFACES) return INVALID_VALUE;
  Decoder *d = *handle = calloc(1, sizeof *d);
  d->info = *info;
  d->pitch = (info->ulTargetWidth * (info->bitDepthMinus8 ? 2 : 1) + 511) & ~511;
  d->mapped = calloc(d->pitch, 2 * info->ulTargetHeight + 8);
  account(d->bytes = (info->ulNumDecodeSurfaces + 1) * d->pitch * info->ulHeight * 3 / 2, 0);
  count(&state->decoders_created);
  sleep_until(now() + state->create_ms / 1e3);
  return 0;
}

int cuvidDestroyDecoder(Decoder *d) {
  account(-d->bytes, 0);
  free(d->mapped), free(d);
  return 0;
}

// One decoder uses one engine at a time, and takes whichever is free first.
static double book_engine(Decoder *d) {
  double area = (double)d->info.ulWidth * d->info.ulHeight / (1920 * 1080);
  pthread_mutex_lock(&lock);
  int first = 0;
  for (int e = 1; e < state->engines && e < MAX_ENGINES; e++)
    if (engine_free_at[e] < engine_free_at[first]) first = e;
  double start = now();
  if (start < d->busy_until) start = d->busy_until;
  if (start < engine_free_at[first]) start = engine_free_at[first];
  d->busy_until = engine_free_at[first] = start + area / state->fps_1080p;
  pthread_mutex_unlock(&lock);
  return d->busy_until;
}

static uint64_t mix(uint64_t hash, uint64_t value) { return (hash ^ value) * 0x100000001b3; }

int cuvidDecodePicture(Decoder *d, CUVIDPICPARAMS *picture) {
  NEEDS_CONTEXT();
  int codec = d->info.CodecType, surface = picture->CurrPicIdx;
  if (surface < 0 || surface >= d->info.ulNumDecodeSurfaces || 16 * picture->PicWidthInMbs > d->info.ulWidth + 15)
    return INVALID_VALUE;
  int is_intra = codec == cudaVideoCodec_VP9 ? !picture->CodecSpecific.vp9.frameType : picture->intra_pic_flag;
  uint64_t key = is_intra ? mix(d->info.ulWidth, d->info.bitDepthMinus8) : d->chain;
  if (codec == cudaVideoCodec_AV1) key = mix(key, picture->CodecSpecific.av1.frame_offset);
  // Zeros are skipped, since start codes of three and of four bytes leave different numbers of them.
  // So is the start of a VP9 keyframe, where the dali backend rewrites the range.
  for (unsigned i = codec == cudaVideoCodec_VP9 && is_intra ? 5 : 0; i < picture->nBitstreamDataLen; i++)
    if (picture->pBitstreamData[i]) key = mix(key, picture->pBitstreamData[i]);
  // In HEVC and AV1 a reference picture that nothing needs may be left out, so only intra pictures are chained.
  int may_be_left_out = codec == cudaVideoCodec_HEVC || codec == cudaVideoCodec_AV1;
  if (may_be_left_out ? is_intra : picture->ref_pic_flag || codec == cudaVideoCodec_VP9) d->chain = key;
  d->key[surface] = key;
  d->ready_at[surface] = is_recording ? 0 : book_engine(d);
  count(&state->pictures_decoded);
  return 0;
}

// A picture's file holds two uint32s, the width in bytes and the height, and then the NV12 or P010 rows.
// An unknown picture leaves the last one's pixels in place, as a real surface would.
static int load_picture(Decoder *d, uint64_t key) {
  char path[4096];
  uint32_t size[2];
  snprintf(path, sizeof path, "%s/pictures/%016lx", getenv("STANDIN_FOLDER"), key);
  FILE *file = fopen(path, "rb");
  if (!file) return 0;
  char buffer[1 << 16];
  setvbuf(file, buffer, _IOFBF, sizeof buffer);
  if (fread(size, 4, 2, file) == 2 && size[0] <= d->pitch && size[1] <= d->info.ulTargetHeight)
    for (uint32_t row = 0; row < size[1] * 3 / 2; row++) {
      size_t line = row < size[1] ? row : row - size[1] + d->info.ulTargetHeight;
      if (!fread(d->mapped + line * d->pitch, size[0], 1, file)) break;
    }
  fclose(file);
  return 1;
}

int cuvidMapVideoFrame64(Decoder *d, int surface, unsigned long long *pointer, unsigned *pitch, void *options) {
  NEEDS_CONTEXT();
  sleep_until(d->ready_at[surface]);
  if (is_recording) memcpy(d->mapped, &d->key[surface], sizeof(uint64_t));
  else d->is_unknown[surface] = !load_picture(d, d->key[surface]);
  *pointer = (unsigned long long)d->mapped, *pitch = d->pitch;
  count(&state->pictures_mapped);
  return 0;
}

// As NVIDIA documents it, only H.264 and HEVC have a status.
int cuvidGetDecodeStatus(Decoder *d, int surface, CUVIDGETDECODESTATUS *status) {
  NEEDS_CONTEXT();
  int codec = d->info.CodecType;
  if (!state->reports_status || (codec != cudaVideoCodec_H264 && codec != cudaVideoCodec_HEVC)) return NOT_SUPPORTED;
  if (d->is_unknown[surface]) count(&state->errors_reported);
  status->decodeStatus = d->is_unknown[surface] ? cuvidDecodeStatus_Error_Concealed : cuvidDecodeStatus_Success;
  return 0;
}
