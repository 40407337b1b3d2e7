// FlashAttention in fp32 arithmetic, for any Vulkan 1.1 device. It uses no subgroup operation.
//
// Both products are register-tiled matrix products. The 128 invocations form a 16 x 8 grid, and each owns
// 4 queries by an eighth of the keys, then by an eighth of the value columns. Operands pass through shared
// memory a chunk at a time, so its size does not depend on head_dim.
#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_spirv_intrinsics : require
#include "common.glsl"

// SignedZeroInfNanPreserve, for fp32. Masks are infinities, which Metal's compiler otherwise assumes away.
spirv_execution_mode(extensions = ["SPV_KHR_float_controls"], capabilities = [4466], 4461, 32);

layout(constant_id = 7) const uint DTYPE = 0;        // 0 fp32, 1 fp16, 2 bf16
layout(constant_id = 8) const uint CHUNK = 8;        // vec4s of a query or key row in shared memory at once; even
layout(constant_id = 9) const uint VALUE_KEYS = 16;  // rows of values in shared memory at once
layout(constant_id = 10) const uint OWN_COLUMNS = 2;  // vec4s of an output row per invocation
layout(constant_id = 11) const uint SHARED_VECTORS = 2048;
layout(constant_id = 12) const bool PREFETCH = true;

const uint INVOCATIONS = 128, DOWN = 16, ACROSS = 8, ROWS = 4 * DOWN;
const uint OWN_KEYS = KEYS / ACROSS;
const uint PER_WORD = DTYPE == 0 ? 1 : 2;  // vec4s
const uint SLICE = ACROSS * OWN_COLUMNS;   // vec4s of an output row per workgroup
const uint SLICES = (WIDTH / 4 + SLICE - 1) / SLICE;

// Odd strides keep neighbouring rows in different banks. The weights and values reuse the first two regions.
const uint CHUNK_STRIDE = CHUNK + 1, WEIGHT_STRIDE = DOWN + 1;
const uint QUERY_AT = 0, KEY_AT = ROWS * CHUNK_STRIDE;
const uint WEIGHT_AT = 0, VALUE_AT = KEYS * WEIGHT_STRIDE;
shared vec4 tiles[SHARED_VECTORS];
shared vec4 exchange[ACROSS][DOWN];

vec4 widen(uvec2 pairs) {
    if (DTYPE == 1) return vec4(unpackHalf2x16(pairs.x), unpackHalf2x16(pairs.y));
    return uintBitsToFloat(uvec4(pairs.x << 16, pairs.x & 0xffff0000u, pairs.y << 16, pairs.y & 0xffff0000u));
}

void put(uint at, uvec4 word) {
    if (DTYPE == 0) {
        tiles[at] = uintBitsToFloat(word);
    } else {
        tiles[at] = widen(word.xy);
        tiles[at + 1] = widen(word.zw);
    }
}

const uint CHUNK_WORDS = CHUNK / PER_WORD, DEPTH_WORDS = DEPTH / 4 / PER_WORD;
const uint SLICE_WORDS = SLICE / PER_WORD, WIDTH_WORDS = WIDTH / 4 / PER_WORD;
const uint QUERY_LOADS = (ROWS * CHUNK_WORDS + INVOCATIONS - 1) / INVOCATIONS;
const uint KEY_LOADS = (KEYS * CHUNK_WORDS + INVOCATIONS - 1) / INVOCATIONS;
const uint VALUE_LOADS = (VALUE_KEYS * SLICE_WORDS + INVOCATIONS - 1) / INVOCATIONS;

// The next values wait in registers, so that their trip from memory overlaps the arithmetic on these.
// With PREFETCH, so does the next chunk of queries and keys.
uvec4 next_queries[QUERY_LOADS], next_keys[KEY_LOADS], next_values[VALUE_LOADS];

// Queries past the end repeat the last one, and their results are dropped.
void fetch_chunk(Place place, uint first_key, uint first_word) {
    [[unroll]] for (uint i = 0; i < QUERY_LOADS; i++) {
        uint index = i * INVOCATIONS + gl_LocalInvocationIndex;
        uint row = place.head_row + min(place.row + index / CHUNK_WORDS, call.queries - 1);
        next_queries[i] = query_words[row * DEPTH_WORDS + first_word + index % CHUNK_WORDS];
    }
    [[unroll]] for (uint i = 0; i < KEY_LOADS; i++) {
        uint index = i * INVOCATIONS + gl_LocalInvocationIndex;
        uint key = key_row(place, first_key + index / CHUNK_WORDS);
        next_keys[i] = key_words[key * DEPTH_WORDS + first_word + index % CHUNK_WORDS];
    }
}

void stage_chunk() {
    [[unroll]] for (uint i = 0; i < QUERY_LOADS; i++) {
        uint index = i * INVOCATIONS + gl_LocalInvocationIndex;
        uint at = index / CHUNK_WORDS * CHUNK_STRIDE + index % CHUNK_WORDS * PER_WORD;
        if (index < ROWS * CHUNK_WORDS) put(QUERY_AT + at, next_queries[i]);
    }
    [[unroll]] for (uint i = 0; i < KEY_LOADS; i++) {
        uint index = i * INVOCATIONS + gl_LocalInvocationIndex;
        uint at = index / CHUNK_WORDS * CHUNK_STRIDE + index % CHUNK_WORDS * PER_WORD;
        if (index < KEYS * CHUNK_WORDS) put(KEY_AT + at, next_keys[i]);
    }
}

void fetch_values(Place place, uint first_key, uint slice) {
    [[unroll]] for (uint i = 0; i < VALUE_LOADS; i++) {
        uint index = i * INVOCATIONS + gl_LocalInvocationIndex;
        uint key = key_row(place, first_key + index / SLICE_WORDS);
        next_values[i] = value_words[key * WIDTH_WORDS + min(slice * SLICE_WORDS + index % SLICE_WORDS, WIDTH_WORDS - 1)];
    }
}

void stage_values() {
    [[unroll]] for (uint i = 0; i < VALUE_LOADS; i++) {
        uint index = i * INVOCATIONS + gl_LocalInvocationIndex;
        if (index < VALUE_KEYS * SLICE_WORDS) put(VALUE_AT + index * PER_WORD, next_values[i]);
    }
}

void main() {
    // In each four invocations, pairs share a query and pairs share a key, which halves the shared-memory reads.
    uint me = gl_LocalInvocationIndex;
    uint x = (me & 1) | (me >> 1 & 6), y = (me >> 1 & 1) | (me >> 3 & 14);
    uint block = call.first_block + gl_WorkGroupID.x, slice = block % SLICES;
    Place place = find_place(block / SLICES, ROWS);

    // A vec4 of scores, maxima or sums runs over the invocation's queries: y, y + 16, y + 32 and y + 48.
    vec4 row_max = vec4(LOWEST), row_sum = vec4(0.0);
    vec4 sums[4][OWN_COLUMNS];
    [[unroll]] for (uint r = 0; r < 4; r++)
        [[unroll]] for (uint c = 0; c < OWN_COLUMNS; c++) sums[r][c] = vec4(0.0);

    if (PREFETCH) fetch_chunk(place, 0, 0);
    for (uint first_key = 0; first_key < place.keys; first_key += KEYS) {
        vec4 scores[OWN_KEYS];
        [[unroll]] for (uint k = 0; k < OWN_KEYS; k++) scores[k] = vec4(0.0);
        [[dont_unroll]] for (uint word = 0; word < DEPTH_WORDS; word += CHUNK_WORDS) {
            if (!PREFETCH) fetch_chunk(place, first_key, word);
            barrier();
            stage_chunk();
            barrier();
            if (PREFETCH && word + CHUNK_WORDS < DEPTH_WORDS) fetch_chunk(place, first_key, word + CHUNK_WORDS);
            [[unroll]] for (uint d = 0; d < CHUNK; d++) {
                mat4 query;
                [[unroll]] for (uint r = 0; r < 4; r++) query[r] = tiles[QUERY_AT + (y + r * DOWN) * CHUNK_STRIDE + d];
                query = transpose(query);
                [[unroll]] for (uint k = 0; k < OWN_KEYS; k++) {
                    vec4 key = tiles[KEY_AT + (x + k * ACROSS) * CHUNK_STRIDE + d];
                    [[unroll]] for (uint i = 0; i < 4; i++) scores[k] = fma(query[i], vec4(key[i]), scores[k]);
                }
            }
        }
        fetch_values(place, first_key, slice);

        [[unroll]] for (uint k = 0; k < OWN_KEYS; k++)
            [[unroll]] for (uint r = 0; r < 4; r++) scores[k][r] = scaled(scores[k][r]);
        if (needs_masking(place, first_key)) {
            [[unroll]] for (uint k = 0; k < OWN_KEYS; k++)
                [[unroll]] for (uint r = 0; r < 4; r++)
                    scores[k][r] = masked(scores[k][r], place, place.row + y + r * DOWN, first_key + x + k * ACROSS);
        }
        vec4 new_max = row_max;
        [[unroll]] for (uint k = 0; k < OWN_KEYS; k++) new_max = max(new_max, scores[k]);
        exchange[x][y] = new_max;
        barrier();
        [[unroll]] for (uint other = 0; other < ACROSS; other++) new_max = max(new_max, exchange[other][y]);
        [[unroll]] for (uint r = 0; r < 4; r++) {
            float rescale = weight(row_max[r], new_max[r]);
            row_sum[r] *= rescale;
            [[unroll]] for (uint c = 0; c < OWN_COLUMNS; c++) sums[r][c] *= rescale;
        }
        row_max = new_max;
        [[unroll]] for (uint k = 0; k < OWN_KEYS; k++) {
            [[unroll]] for (uint r = 0; r < 4; r++) scores[k][r] = weight(scores[k][r], row_max[r]);
            row_sum += scores[k];
            tiles[WEIGHT_AT + (x + k * ACROSS) * WEIGHT_STRIDE + y] = scores[k];
        }

        // In fp32, the rounding of one long sum would show. So a tile is summed alone, and then added.
        vec4 earlier[4][OWN_COLUMNS];
        if (DTYPE == 0) {
            [[unroll]] for (uint r = 0; r < 4; r++)
                [[unroll]] for (uint c = 0; c < OWN_COLUMNS; c++) earlier[r][c] = sums[r][c], sums[r][c] = vec4(0.0);
        }
        [[dont_unroll]] for (uint first = 0; first < KEYS; first += VALUE_KEYS) {
            if (first > 0) barrier();
            stage_values();
            barrier();
            fetch_values(place, first_key + first + VALUE_KEYS, slice);
            [[unroll]] for (uint k = 0; k < VALUE_KEYS; k++) {
                vec4 weights = tiles[WEIGHT_AT + (first + k) * WEIGHT_STRIDE + y];
                [[unroll]] for (uint c = 0; c < OWN_COLUMNS; c++) {
                    vec4 value = tiles[VALUE_AT + k * SLICE + x + c * ACROSS];
                    [[unroll]] for (uint r = 0; r < 4; r++) sums[r][c] = fma(vec4(weights[r]), value, sums[r][c]);
                }
            }
        }
        if (DTYPE == 0) {
            [[unroll]] for (uint r = 0; r < 4; r++)
                [[unroll]] for (uint c = 0; c < OWN_COLUMNS; c++) sums[r][c] += earlier[r][c];
        }
        if (PREFETCH) fetch_chunk(place, first_key + KEYS, 0);
    }

    exchange[x][y] = row_sum;
    barrier();
    row_sum = vec4(0.0);
    [[unroll]] for (uint other = 0; other < ACROSS; other++) row_sum += exchange[other][y];
    [[unroll]] for (uint r = 0; r < 4; r++) {
        uint row = place.row + y + r * DOWN;
        if (row < call.queries) {
            [[unroll]] for (uint c = 0; c < OWN_COLUMNS; c++) {
                uint column = slice * SLICE + x + c * ACROSS;
                if (column < WIDTH / 4) outputs[(place.head_row + row) * (WIDTH / 4) + column] = sums[r][c] * reciprocal(row_sum[r]);
            }
            if (x == 0 && slice == 0) stats[place.head_row + row] = vec2(row_max[r], row_sum[r]);
        }
    }
}
