// FlashAttention on KHR_cooperative_matrix, for 16-bit inputs, with fp32 sums.
//
// Each subgroup keeps its queries, its output and its softmax in matrix registers. Which invocation holds
// which element is the driver's secret, so the usual route is through shared memory on every tile. This avoids it:
//  - A row's maximum is held as a matrix with constant rows, and raised only when a weight would
//    grow too large. Until then the softmax is elementwise, and needs no row maximum.
//  - Row sums are a product with a matrix of ones.
//  - Loading a matrix whose elements are their own indices reveals the layout. Where an operand's layout is an
//    accumulator's, weights pass from one product to the next without leaving their registers.
#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_KHR_shader_subgroup_vote : require
#ifdef BFLOAT16
#extension GL_EXT_bfloat16 : require
#define ELEMENT bfloat16_t
const float HEADROOM = 30.0;  // how far a score may pass its maximum
#else
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#define ELEMENT float16_t
const float HEADROOM = 11.0;  // exp(11) is just below fp16's largest value
#endif
#include "common.glsl"

layout(constant_id = 7) const uint M = 16;  // the device multiplies M x N by N x N
layout(constant_id = 8) const uint N = 16;
layout(constant_id = 9) const uint SUBGROUPS = 4;
layout(constant_id = 10) const uint LANES = 32;
layout(constant_id = 11) const uint ROW_TILES = 1;  // per subgroup
// Whether an operand's layout is an accumulator's: 0 no, 1 yes, 2 find out. Knowing it frees registers for more subgroups.
layout(constant_id = 12) const uint SAME_LAYOUT = 2;
// lavapipe's subgroup is one SIMD vector, and it takes a subgroup's barrier for a workgroup's.
layout(constant_id = 13) const bool LOCKSTEP = false;
layout(constant_id = 14) const uint SLICE = 64;  // columns of value per workgroup: the registers hold only so many
layout(constant_id = 15) const uint STAGES = 1;  // tiles in shared memory. With two, a tile takes one barrier
layout(constant_id = 16) const bool FUSES_SCALE = false;  // into the exponent, where it can. That takes registers

// Up to here, a score that is fused into the subtraction differs too little from the rounded one to matter.
const float MODERATE_MAX = 256.0;

#define Left coopmat<ELEMENT, gl_ScopeSubgroup, M, N, gl_MatrixUseA>
#define Right coopmat<ELEMENT, gl_ScopeSubgroup, N, N, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>
#define ROW_MAJOR gl_CooperativeMatrixLayoutRowMajor
#define COLUMN_MAJOR gl_CooperativeMatrixLayoutColumnMajor
#define EACH_ELEMENT(e, matrix) [[unroll]] for (int e = 0; e < matrix.length(); e++)
#define EACH_SCORE(r, k, e) EACH(k, KEY_TILES) EACH(r, ROW_TILES) EACH_ELEMENT(e, row_sum[0])

const uint INVOCATIONS = SUBGROUPS * LANES, ROWS = SUBGROUPS * ROW_TILES * M;
const uint KEY_TILES = KEYS / N, DEPTH_TILES = (DEPTH + N - 1) / N, WIDTH_TILES = (SLICE + N - 1) / N;
const uint TILE_WORDS = N / 8, DEPTH_WORDS = DEPTH / 8, WIDTH_WORDS = WIDTH / 8;
const uint SLICES = (WIDTH + SLICE - 1) / SLICE, SLICE_WORDS = SLICE / 8;
// One spare word keeps neighbouring rows in different banks.
const uint KEY_STRIDE = DEPTH_TILES * TILE_WORDS + 1, VALUE_STRIDE = WIDTH_TILES * TILE_WORDS + 1;
const uint KEY_LOADS = (KEYS * DEPTH_WORDS + INVOCATIONS - 1) / INVOCATIONS;
const uint VALUE_LOADS = (KEYS * SLICE_WORDS + INVOCATIONS - 1) / INVOCATIONS;

shared uvec4 key_tile[STAGES * KEYS * KEY_STRIDE];
shared uvec4 value_tile[STAGES * KEYS * VALUE_STRIDE];
shared float indices[M * N];
shared float scratch[SUBGROUPS * M * N];
shared ELEMENT narrow_scratch[SUBGROUPS * M * N];
shared float row_maxima[SUBGROUPS * M];

// The next tile waits in registers, so that its trip from memory overlaps the products of this one.
uvec4 next_keys[KEY_LOADS], next_values[VALUE_LOADS];
const bool FETCHES_LATE = DEPTH > 64;  // a wide head has no registers for it until the scores are done

void sync_subgroup() {
    if (LOCKSTEP) {
        memoryBarrier(gl_ScopeSubgroup, gl_StorageSemanticsShared, gl_SemanticsAcquireRelease);
    } else {
        controlBarrier(gl_ScopeSubgroup, gl_ScopeSubgroup, gl_StorageSemanticsShared, gl_SemanticsAcquireRelease);
    }
}

// Not gl_LocalInvocationIndex, which need not follow the subgroups.
uint invocation() { return gl_SubgroupID * LANES + gl_SubgroupInvocationID; }

uint own_scratch() { return gl_SubgroupID * M * N; }

uint own_slice() { return (call.first_block + gl_WorkGroupID.x) % SLICES; }

void fetch_tile(Place place, uint first_key) {
    EACH(i, KEY_LOADS) {
        uint index = i * INVOCATIONS + invocation();
        uint key = key_row(place, first_key + index / DEPTH_WORDS);
        next_keys[i] = key_words[key * DEPTH_WORDS + index % DEPTH_WORDS];
    }
    EACH(i, VALUE_LOADS) {
        uint index = i * INVOCATIONS + invocation();
        uint key = key_row(place, first_key + index / SLICE_WORDS);
        uint word = own_slice() * SLICE_WORDS + index % SLICE_WORDS;
        next_values[i] = value_words[key * WIDTH_WORDS + (WIDTH % SLICE == 0 ? word : min(word, WIDTH_WORDS - 1))];
    }
}

void stage_tile(uint at) {
    EACH(i, KEY_LOADS) {
        uint index = i * INVOCATIONS + invocation();
        bool inside = (i + 1) * INVOCATIONS <= KEYS * DEPTH_WORDS || index < KEYS * DEPTH_WORDS;
        if (inside) key_tile[(at + index / DEPTH_WORDS) * KEY_STRIDE + index % DEPTH_WORDS] = next_keys[i];
    }
    EACH(i, VALUE_LOADS) {
        uint index = i * INVOCATIONS + invocation();
        bool inside = (i + 1) * INVOCATIONS <= KEYS * SLICE_WORDS || index < KEYS * SLICE_WORDS;
        if (inside) value_tile[(at + index / SLICE_WORDS) * VALUE_STRIDE + index % SLICE_WORDS] = next_values[i];
    }
}

// Each element of the result is its own row * N + column.
Sums find_layout() {
    Sums positions;
    coopMatLoad(positions, indices, 0, N, ROW_MAJOR);
    return positions;
}

bool layouts_agree() {
    for (uint i = gl_SubgroupInvocationID; i < M * N; i += LANES) narrow_scratch[own_scratch() + i] = ELEMENT(float(i));
    sync_subgroup();
    Left operand;
    coopMatLoad(operand, narrow_scratch, own_scratch(), N, ROW_MAJOR);
    Sums positions = find_layout();
    bool same = operand.length() == positions.length();
    EACH_ELEMENT(e, positions) {
        if (e < operand.length()) same = same && float(operand[e]) == positions[e];
    }
    return subgroupAll(same);
}

Left to_operand(Sums weights, bool same_layout) {
    Left operand = Left(ELEMENT(0.0));
    if (same_layout) {
        EACH_ELEMENT(e, weights) {
            if (e < operand.length()) operand[e] = ELEMENT(weights[e]);
        }
    } else {
        Sums positions = find_layout();
        sync_subgroup();
        EACH_ELEMENT(e, weights) narrow_scratch[own_scratch() + uint(positions[e])] = ELEMENT(weights[e]);
        sync_subgroup();
        coopMatLoad(operand, narrow_scratch, own_scratch(), N, ROW_MAJOR);
    }
    return operand;
}

// Replaces each element by the largest in its row.
Sums row_maximum(Sums values) {
    sync_subgroup();
    coopMatStore(values, scratch, own_scratch(), M, COLUMN_MAJOR);
    sync_subgroup();
    for (uint row = gl_SubgroupInvocationID; row < M; row += LANES) {
        float largest = LOWEST;
        EACH(column, N) largest = max(largest, scratch[own_scratch() + column * M + row]);
        row_maxima[gl_SubgroupID * M + row] = largest;
    }
    sync_subgroup();
    Sums positions = find_layout();
    EACH_ELEMENT(e, values) values[e] = row_maxima[gl_SubgroupID * M + uint(positions[e]) / N];
    return values;
}

void store_output(Sums values, Place place, uint first_row, uint first_column) {
    sync_subgroup();
    coopMatStore(values, scratch, own_scratch(), N, ROW_MAJOR);
    sync_subgroup();
    for (uint i = gl_SubgroupInvocationID * 4; i < M * N; i += LANES * 4) {
        uint row = first_row + i / N, column = first_column + i % N, at = own_scratch() + i;
        vec4 four = vec4(scratch[at], scratch[at + 1], scratch[at + 2], scratch[at + 3]);
        if (row < call.queries && column < WIDTH) outputs[((place.head_row + row) * WIDTH + column) / 4] = four;
    }
}

void main() {
    Place place = find_place((call.first_block + gl_WorkGroupID.x) / SLICES, ROWS);
    uint own_row = gl_SubgroupID * ROW_TILES * M;
    fetch_tile(place, 0);
    for (uint i = invocation(); i < M * N; i += INVOCATIONS) indices[i] = float(i);
    // Where head_dim does not fill its last matrix, the padding is zeroed once and never written again.
    for (uint key = invocation(); key < STAGES * KEYS; key += INVOCATIONS) {
        key_tile[key * KEY_STRIDE + DEPTH_WORDS] = uvec4(0);
        value_tile[key * VALUE_STRIDE + SLICE_WORDS] = uvec4(0);
    }

    // Queries come in through the keys' tile.
    Left query[ROW_TILES][DEPTH_TILES];
    for (uint first = 0; first < ROWS; first += KEYS) {
        EACH(i, KEY_LOADS) {
            uint index = i * INVOCATIONS + invocation();
            uint row = place.head_row + min(place.row + first + index / DEPTH_WORDS, call.queries - 1);
            uvec4 word = query_words[row * DEPTH_WORDS + index % DEPTH_WORDS];
            if (index < KEYS * DEPTH_WORDS) key_tile[index / DEPTH_WORDS * KEY_STRIDE + index % DEPTH_WORDS] = word;
        }
        barrier();
        EACH(r, ROW_TILES) {
            uint row = own_row + r * M - first;
            if (row < KEYS) {
                EACH(d, DEPTH_TILES) coopMatLoad(query[r][d], key_tile, row * KEY_STRIDE + d * TILE_WORDS, KEY_STRIDE, ROW_MAJOR);
            }
        }
        barrier();
    }
    bool same_layout = SAME_LAYOUT == 2 ? layouts_agree() : SAME_LAYOUT == 1;

    Sums sums[ROW_TILES][WIDTH_TILES], row_sum[ROW_TILES], row_max[ROW_TILES];
    EACH(r, ROW_TILES) {
        EACH(c, WIDTH_TILES) sums[r][c] = Sums(0.0);
        row_sum[r] = Sums(0.0);
        row_max[r] = Sums(LOWEST);
    }

    bool is_moderate = false;
    for (uint first_key = 0; first_key < place.keys; first_key += KEYS) {
        uint at = STAGES == 1 ? 0 : first_key % (STAGES * KEYS);
        stage_tile(at);
        barrier();
        if (!FETCHES_LATE) fetch_tile(place, first_key + KEYS);

        Sums scores[ROW_TILES][KEY_TILES];
        EACH(k, KEY_TILES) {
            EACH(r, ROW_TILES) scores[r][k] = Sums(0.0);
            EACH(d, DEPTH_TILES) {
                Right key;
                coopMatLoad(key, key_tile, (at + k * N) * KEY_STRIDE + d * TILE_WORDS, KEY_STRIDE, COLUMN_MAJOR);
                EACH(r, ROW_TILES) scores[r][k] = coopMatMulAdd(query[r][d], key, scores[r][k]);
            }
        }

        // Either way, the products become exponents in base 2.
        bool is_plain = FUSES_SCALE && is_moderate && !needs_masking(place, first_key);
        if (is_plain) {
            float excess = 0.0;
            EACH(r, ROW_TILES) EACH_ELEMENT(e, row_sum[0]) {
                float largest = scores[r][0][e];
                EACH(k, KEY_TILES) largest = max(largest, scores[r][k][e]);
                excess = max(excess, fma(largest, call.scale, -row_max[r][e]));
            }
            is_plain = !subgroupAny(excess > HEADROOM);
        }
        if (is_plain) {
            EACH_SCORE(r, k, e) scores[r][k][e] = fma(scores[r][k][e], call.scale * LOG2_E, row_max[r][e] * -LOG2_E);
        } else {
            EACH_SCORE(r, k, e) scores[r][k][e] = scaled(scores[r][k][e]);
            if (needs_masking(place, first_key)) {
                Sums positions = find_layout();
                EACH_ELEMENT(e, positions) {
                    uint row = place.row + own_row + uint(positions[e]) / N, key = first_key + uint(positions[e]) % N;
                    EACH(r, ROW_TILES) EACH(k, KEY_TILES) scores[r][k][e] = masked(scores[r][k][e], place, row + r * M, key + k * N);
                }
            }

            Sums largest[ROW_TILES];
            bool too_large = false;
            EACH(r, ROW_TILES) {
                largest[r] = row_max[r];
                EACH_ELEMENT(e, row_sum[0]) {
                    EACH(k, KEY_TILES) largest[r][e] = max(largest[r][e], scores[r][k][e]);
                    too_large = too_large || largest[r][e] - row_max[r][e] > HEADROOM;
                }
            }
            if (subgroupAny(too_large)) {
                float farthest = 0.0;
                EACH(r, ROW_TILES) {
                    Sums new_max = row_maximum(largest[r]);
                    EACH_ELEMENT(e, new_max) {
                        float rescale = weight(row_max[r][e], new_max[e]);
                        row_sum[r][e] *= rescale;
                        EACH(c, WIDTH_TILES) sums[r][c][e] *= rescale;
                        farthest = max(farthest, abs(new_max[e]));
                    }
                    row_max[r] = new_max;
                }
                if (FUSES_SCALE) is_moderate = subgroupAll(farthest < MODERATE_MAX && call.scale > 0.0);
            }
            EACH_SCORE(r, k, e) scores[r][k][e] = exponent(scores[r][k][e], row_max[r][e]);
        }

        if (FETCHES_LATE) fetch_tile(place, first_key + KEYS);
        EACH(k, KEY_TILES) {
            Left weights[ROW_TILES];
            EACH(r, ROW_TILES) {
                EACH_ELEMENT(e, row_sum[0]) scores[r][k][e] = exp2(scores[r][k][e]);
                weights[r] = to_operand(scores[r][k], same_layout);
                row_sum[r] = coopMatMulAdd(weights[r], Right(ELEMENT(1.0)), row_sum[r]);
            }
            EACH(c, WIDTH_TILES) {
                Right value;
                coopMatLoad(value, value_tile, (at + k * N) * VALUE_STRIDE + c * TILE_WORDS, VALUE_STRIDE, ROW_MAJOR);
                EACH(r, ROW_TILES) sums[r][c] = coopMatMulAdd(weights[r], value, sums[r][c]);
            }
        }
        if (STAGES == 1) barrier();
    }

    Sums positions = find_layout();
    EACH(r, ROW_TILES) {
        uint first_row = place.row + own_row + r * M;
        EACH_ELEMENT(e, positions) {
            uint row = first_row + uint(positions[e]) / N;
            bool is_first = own_slice() == 0 && uint(positions[e]) % N == 0;
            if (is_first && row < call.queries) stats[place.head_row + row] = vec2(row_max[r][e], row_sum[r][e]);
            float inverse = reciprocal(row_sum[r][e]);
            EACH(c, WIDTH_TILES) sums[r][c][e] *= inverse;
        }
        EACH(c, WIDTH_TILES) store_output(sums[r][c], place, first_row, own_slice() * SLICE + c * N);
    }
}
