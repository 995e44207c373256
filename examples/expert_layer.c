/* A router and a mixture-of-experts layer on the CPU, in C99. For a GPU, put the buffers and the
 * workspace there, and name that device and a stream in the tensors and the context. */
#include <opforge/c_api.h>
#include <stdio.h>
#include <stdlib.h>

enum { TOKENS = 4, HIDDEN = 256, EXPERTS = 8, WIDTH = 128, TOP_K = 2 };

static float x[TOKENS * HIDDEN], out[TOKENS * HIDDEN];
static float router[EXPERTS * HIDDEN], logits[TOKENS * EXPERTS], weights[TOKENS * TOP_K];
static float w13[EXPERTS * 2 * WIDTH * HIDDEN], w2[EXPERTS * HIDDEN * WIDTH];
static int32_t ids[TOKENS * TOP_K];

/* A row-major view on the CPU, of the sizes that follow its dtype. */
#define VIEW(buffer, type, ...)                                                  \
  (&(opforge_tensor){.data = (buffer),                                           \
                     .dtype = (type),                                            \
                     .rank = sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), \
                     .sizes = (int64_t[]){__VA_ARGS__}})

static void check(opforge_status status) {
  if (status == OPFORGE_OK) return;
  fprintf(stderr, "opforge: %s\n", opforge_last_error());
  exit(1);
}

static void layer(const opforge_context* ctx) {
  const opforge_tensor* tokens = VIEW(x, OPFORGE_FLOAT32, TOKENS, HIDDEN);
  const opforge_tensor* scores = VIEW(logits, OPFORGE_FLOAT32, TOKENS, EXPERTS);
  const opforge_tensor* topk_weights = VIEW(weights, OPFORGE_FLOAT32, TOKENS, TOP_K);
  const opforge_tensor* topk_ids = VIEW(ids, OPFORGE_INT32, TOKENS, TOP_K);

  check(opforge_linear(ctx, scores, tokens, VIEW(router, OPFORGE_FLOAT32, EXPERTS, HIDDEN),
                       /*bias=*/NULL, /*scale=*/NULL, /*quantize_activations=*/false));
  check(opforge_moe_topk(ctx, topk_weights, topk_ids, scores, TOP_K, "softmax",
                         /*renormalize=*/true, /*bias=*/NULL, /*num_groups=*/1,
                         /*top_groups=*/NULL, /*scale=*/1));
  check(opforge_fused_moe(ctx, VIEW(out, OPFORGE_FLOAT32, TOKENS, HIDDEN), tokens,
                          VIEW(w13, OPFORGE_FLOAT32, EXPERTS, 2 * WIDTH, HIDDEN),
                          VIEW(w2, OPFORGE_FLOAT32, EXPERTS, HIDDEN, WIDTH), topk_weights, topk_ids,
                          "silu", /*expert_offset=*/0,
                          /* No shared expert. */ NULL, NULL, NULL,
                          /* Nothing is quantised. */ NULL, NULL, NULL, NULL, 0));
}

static void randomize(float* values, size_t bytes, float range) {
  for (size_t i = 0; i < bytes / sizeof(float); ++i)
    values[i] = range * (2.0f * (float)rand() / (float)RAND_MAX - 1);
}

int main(void) {
  randomize(x, sizeof(x), 1);
  randomize(router, sizeof(router), 0.1f);
  randomize(w13, sizeof(w13), 0.1f);
  randomize(w2, sizeof(w2), 0.1f);

  size_t bytes = 0;
  layer(&(opforge_context){.workspace_needed = &bytes});
  void* workspace = malloc(bytes);
  layer(&(opforge_context){.workspace = workspace, .workspace_bytes = bytes});
  free(workspace);

  for (int token = 0; token < TOKENS; ++token) {
    printf("token %d: experts %d and %d, out[0] = %+.4f\n", token, ids[token * TOP_K],
           ids[token * TOP_K + 1], out[token * HIDDEN]);
  }
  return 0;
}
