/* A worker in C: plain attention on packed bf16 tensors. docs/protocol.md explains the messages.
 *
 *     cc -O2 examples/worker.c -lcjson -lm -o worker
 *     kernproof run attention/llama3-8b --backend exec:./worker
 */
#include <cjson/cJSON.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_BUFFERS = 32, MAX_HEAD_SIZE = 512 };

typedef struct {
    char *data;
    long shape[3], strides[3];
} Tensor;

static char *buffers[MAX_BUFFERS];

static cJSON *get(const cJSON *object, const char *key) { return cJSON_GetObjectItem(object, key); }
static double number(const cJSON *object, const char *key) { return get(object, key)->valuedouble; }
static long item(const cJSON *array, int at) { return (long)cJSON_GetArrayItem(array, at)->valuedouble; }

static Tensor tensor(const cJSON *view) {
    Tensor t = {buffers[(int)number(view, "buffer")] + (long)number(view, "offset"), {0}, {0}};
    for (int axis = 0; axis < cJSON_GetArraySize(get(view, "shape")); axis++) {
        t.shape[axis] = item(get(view, "shape"), axis);
        t.strides[axis] = item(get(view, "strides"), axis);
    }
    return t;
}

static uint16_t *at(Tensor t, long token, long head, long dim) {
    return (uint16_t *)t.data + token * t.strides[0] + head * t.strides[1] + dim * t.strides[2];
}

static float from_bf16(uint16_t code) {
    union { uint32_t bits; float x; } value = {(uint32_t)code << 16};
    return value.x;
}

static uint16_t to_bf16(float x) {
    union { float x; uint32_t bits; } value = {x};
    return (value.bits + 0x7FFF + (value.bits >> 16 & 1)) >> 16;
}

/* The kernel: put yours here. */
static void attention(const cJSON *params, const cJSON *inputs, Tensor out) {
    Tensor q = tensor(get(inputs, "q")), k = tensor(get(inputs, "k")), v = tensor(get(inputs, "v"));
    Tensor q_offsets = tensor(get(inputs, "cu_seqlens_q"));
    const int32_t *cu_q = (int32_t *)q_offsets.data;
    const int32_t *cu_k = (int32_t *)tensor(get(inputs, "cu_seqlens_k")).data;
    const long window = number(params, "window_left"), group = q.shape[1] / k.shape[1];
    const float scale = number(params, "scale");

    for (long b = 0; b + 1 < q_offsets.shape[0]; b++)
        for (long token = cu_q[b]; token < cu_q[b + 1]; token++)
            for (long head = 0; head < q.shape[1]; head++) {
                const long newest = cu_k[b + 1] - (cu_q[b + 1] - token);
                const long oldest = window >= 0 && newest - window > cu_k[b] ? newest - window : cu_k[b];
                float top = -INFINITY, total = 0, sums[MAX_HEAD_SIZE] = {0};
                for (long key = oldest; key <= newest; key++) {
                    float score = 0;
                    for (long d = 0; d < q.shape[2]; d++)
                        score += from_bf16(*at(q, token, head, d)) * from_bf16(*at(k, key, head / group, d));
                    const float raised = fmaxf(top, score * scale);
                    const float shrink = expf(top - raised), weight = expf(score * scale - raised);
                    for (long d = 0; d < v.shape[2]; d++)
                        sums[d] = sums[d] * shrink + weight * from_bf16(*at(v, key, head / group, d));
                    total = total * shrink + weight;
                    top = raised;
                }
                for (long d = 0; d < v.shape[2]; d++)
                    *at(out, token, head, d) = to_bf16(total > 0 ? sums[d] / total : 0);
            }
}

/* Reads or writes the bytes of every extent of every buffer. */
static void transfer(const cJSON *shapes, int reading) {
    for (int index = 0; index < cJSON_GetArraySize(shapes); index++) {
        const cJSON *shape = cJSON_GetArrayItem(shapes, index), *extent;
        if (reading) buffers[index] = realloc(buffers[index], number(shape, "bytes"));
        if (!buffers[index]) exit(1);
        cJSON_ArrayForEach(extent, get(shape, "extents")) {
            char *start = buffers[index] + item(extent, 0);
            const size_t size = item(extent, 1) - item(extent, 0);
            if ((reading ? fread(start, 1, size, stdin) : fwrite(start, 1, size, stdout)) != size) exit(1);
        }
    }
}

int main(void) {
    puts("{\"protocol\": 1, \"device\": \"plain C\", \"operations\": {\"attention\": {"
         "\"fixed\": {\"causal\": true, \"causal_align\": \"bottom_right\"},"
         "\"supports\": {\"q_dtype\": [\"bf16\"], \"kv_dtype\": [\"bf16\"], \"index_dtype\": [\"i32\"],"
         "\"page_size\": [null], \"v_head_size\": [64, 128, 256, 512], \"softcap\": [0],"
         "\"sinks\": [\"none\"], \"alibi\": [false], \"rel_extent\": [0], \"lossy\": [false]}}}}");
    char *line = NULL;
    size_t capacity = 0;
    while (fflush(stdout), getline(&line, &capacity, stdin) > 0) {
        cJSON *request = cJSON_Parse(line), *shapes = get(request, "buffers");
        if (!shapes || cJSON_GetArraySize(shapes) > MAX_BUFFERS) return 1;
        transfer(shapes, 1);
        attention(get(request, "params"), get(request, "inputs"), tensor(get(get(request, "outputs"), "out")));

        /* Sending every buffer back lets kernproof see a stray write into an input. */
        printf("{\"status\": \"done\", \"omitted\": [\"lse\"], \"buffers\": [0");
        for (int index = 1; index < cJSON_GetArraySize(shapes); index++) printf(", %d", index);
        puts("]}");
        transfer(shapes, 0);
        cJSON_Delete(request);
    }
    return 0;
}
