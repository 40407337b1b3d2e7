// FlashAttention with both products as four-way int8 dot products, for devices that have no matrices.
//
// The grid of invocations is the scalar shader's. A row of queries or keys ends with a word that holds its scale,
// and then for a key, the offset that is added to its scores.
// Weights are rounded against their own tile's maximum: against the row's, most would round to 0.
#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_integer_dot_product : require
#include "common.glsl"

const uint INVOCATIONS = 128, DOWN = 16, ACROSS = 8, ROWS = 4 * DOWN;
const uint OWN_KEYS = KEYS / ACROSS, QUADS = KEYS / 4;      // the four keys of a quad share a dot product
const uint ROW_WORDS = DEPTH / 16, SCALE_WORD = ROW_WORDS - 1, ROW_STRIDE = ROW_WORDS | 1;
const uint WIDTH_WORDS = WIDTH / 16;
const uint OWN_COLUMNS = (WIDTH / 4 + ACROSS - 1) / ACROSS;  // vec4s of an output row per invocation
const uint QUAD_STRIDE = ACROSS * OWN_COLUMNS, WEIGHT_STRIDE = DOWN + 1;
const uint KEY_LOADS = (KEYS * ROW_WORDS + INVOCATIONS - 1) / INVOCATIONS;
const uint KEY_VECTORS = KEYS * ROW_STRIDE, VALUE_VECTORS = QUADS * QUAD_STRIDE;
const uint UNROLLED_QUADS = 4;  // all of them would spill
const float STEPS = 127.0;  // of a weight: products of mixed sign are slow on RDNA2

shared ivec4 query_tile[ROWS * ROW_STRIDE];
shared ivec4 tile[KEY_VECTORS > VALUE_VECTORS ? KEY_VECTORS : VALUE_VECTORS];  // keys, and then values
shared ivec4 weight_tile[QUADS * WEIGHT_STRIDE];
shared vec4 exchange[ACROSS][DOWN];

// The next operand waits in registers, so that its trip from memory overlaps the products with this one.
uvec4 next_keys[KEY_LOADS], next_values[4];

void fetch_keys(Place place, uint first_key) {
    EACH(i, KEY_LOADS) {
        uint index = i * INVOCATIONS + gl_LocalInvocationIndex;
        next_keys[i] = key_words[key_row(place, first_key + index / ROW_WORDS) * ROW_WORDS + index % ROW_WORDS];
    }
}

void stage_keys() {
    EACH(i, KEY_LOADS) {
        uint index = i * INVOCATIONS + gl_LocalInvocationIndex;
        if (index < KEYS * ROW_WORDS) tile[index / ROW_WORDS * ROW_STRIDE + index % ROW_WORDS] = ivec4(next_keys[i]);
    }
}

// A quad is four of the keys that one invocation scores. Each invocation fetches 16 columns of one.
void fetch_values(Place place, uint first_key) {
    uint quad = gl_LocalInvocationIndex / WIDTH_WORDS, word = gl_LocalInvocationIndex % WIDTH_WORDS;
    EACH(i, 4) {
        uint key = first_key + quad % ACROSS + (quad / ACROSS * 4 + i) * ACROSS;
        next_values[i] = value_words[key_row(place, key) * WIDTH_WORDS + word];
    }
}

// From four columns of each of four keys, to four keys of each of four columns.
ivec4 transposed(uint a, uint b, uint c, uint d) {
    const uint BYTES = 0x00ff00ffu, LOW = 0x0000ffffu;
    uvec2 front = uvec2(a & BYTES | b << 8 & ~BYTES, a >> 8 & BYTES | b & ~BYTES);
    uvec2 back = uvec2(c & BYTES | d << 8 & ~BYTES, c >> 8 & BYTES | d & ~BYTES);
    return ivec4(front & LOW | back << 16, front >> 16 | back & ~LOW);
}

void stage_values() {
    uint quad = gl_LocalInvocationIndex / WIDTH_WORDS, word = gl_LocalInvocationIndex % WIDTH_WORDS;
    if (quad >= QUADS) return;
    EACH(i, 4) {
        ivec4 columns = transposed(next_values[0][i], next_values[1][i], next_values[2][i], next_values[3][i]);
        tile[quad * QUAD_STRIDE + word * 4 + i] = columns;
    }
}

void main() {
    uint me = gl_LocalInvocationIndex;
    uint x = (me & 1) | (me >> 1 & 6), y = (me >> 1 & 1) | (me >> 3 & 14);
    Place place = find_place(call.first_block + gl_WorkGroupID.x, ROWS);
    fetch_keys(place, 0);
    for (uint index = me; index < ROWS * ROW_WORDS; index += INVOCATIONS) {
        uint row = index / ROW_WORDS, word = index % ROW_WORDS;
        uint source = place.head_row + min(place.row + row, call.queries - 1);
        query_tile[row * ROW_STRIDE + word] = ivec4(query_words[source * ROW_WORDS + word]);
    }
    barrier();

    // A vec4 of scales, scores, maxima or sums runs over the invocation's queries: y, y + 16, y + 32 and y + 48.
    vec4 query_scales, row_max = vec4(LOWEST), row_sum = vec4(0.0);
    EACH(r, 4) query_scales[r] = intBitsToFloat(query_tile[(y + r * DOWN) * ROW_STRIDE + SCALE_WORD].x) * call.scale;
    vec4 sums[4][OWN_COLUMNS];
    EACH(r, 4) EACH(c, OWN_COLUMNS) sums[r][c] = vec4(0.0);

    for (uint first_key = 0; first_key < place.keys; first_key += KEYS) {
        stage_keys();
        barrier();
        fetch_values(place, first_key);
        ivec4 products[OWN_KEYS];
        EACH(k, OWN_KEYS) products[k] = ivec4(0);
        [[dont_unroll]] for (uint word = 0; word < SCALE_WORD; word++) {
            ivec4 query[4];
            EACH(r, 4) query[r] = query_tile[(y + r * DOWN) * ROW_STRIDE + word];
            EACH(k, OWN_KEYS) {
                ivec4 key = tile[(x + k * ACROSS) * ROW_STRIDE + word];
                EACH(i, 4) EACH(r, 4) products[k][r] += dotPacked4x8EXT(query[r][i], key[i]);
            }
        }

        precise vec4 scores[OWN_KEYS];
        EACH(k, OWN_KEYS) {
            vec2 scale_and_offset = intBitsToFloat(tile[(x + k * ACROSS) * ROW_STRIDE + SCALE_WORD].xy);
            scores[k] = fma(vec4(products[k]), query_scales * scale_and_offset.x, scale_and_offset.yyyy);
        }
        if (needs_masking(place, first_key)) {
            EACH(k, OWN_KEYS) EACH(r, 4) {
                scores[k][r] = masked(scores[k][r], place, place.row + y + r * DOWN, first_key + x + k * ACROSS);
            }
        }
        vec4 tile_max = vec4(LOWEST);
        EACH(k, OWN_KEYS) tile_max = max(tile_max, scores[k]);
        exchange[x][y] = tile_max;
        barrier();
        EACH(other, ACROSS) tile_max = max(tile_max, exchange[other][y]);

        // The sum is of the rounded weights, so that their rounding does not change the output's size.
        ivec4 tile_sum = ivec4(0);
        EACH(q, OWN_KEYS / 4) {
            ivec4 quads;
            EACH(r, 4) {
                vec4 weights;
                EACH(i, 4) weights[i] = weight(scores[q * 4 + i][r], tile_max[r]);
                quads[r] = int(packSnorm4x8(weights));
                tile_sum[r] += dotPacked4x8EXT(quads[r], 0x01010101);
            }
            weight_tile[(q * ACROSS + x) * WEIGHT_STRIDE + y] = quads;
        }
        stage_values();
        barrier();
        fetch_keys(place, first_key + KEYS);

        ivec4 tile_sums[4][OWN_COLUMNS];
        EACH(r, 4) EACH(c, OWN_COLUMNS) tile_sums[r][c] = ivec4(0);
        [[dont_unroll]] for (uint first = 0; first < QUADS; first += UNROLLED_QUADS) EACH(next, UNROLLED_QUADS) {
            uint quad = first + next;
            ivec4 weights = weight_tile[quad * WEIGHT_STRIDE + y];
            EACH(c, OWN_COLUMNS) {
                ivec4 value = tile[quad * QUAD_STRIDE + x + c * ACROSS];
                EACH(r, 4) EACH(i, 4) tile_sums[r][c][i] += dotPacked4x8EXT(weights[r], value[i]);
            }
        }
        EACH(r, 4) {
            float new_max = max(row_max[r], tile_max[r]);
            float rescale = weight(row_max[r], new_max), step = weight(tile_max[r], new_max) / STEPS;
            row_sum[r] = row_sum[r] * rescale + float(tile_sum[r]) * step;
            EACH(c, OWN_COLUMNS) sums[r][c] = sums[r][c] * rescale + vec4(tile_sums[r][c]) * step;
            row_max[r] = new_max;
        }
        barrier();
    }

    exchange[x][y] = row_sum;
    barrier();
    row_sum = vec4(0.0);
    EACH(other, ACROSS) row_sum += exchange[other][y];
    EACH(r, 4) {
        uint row = place.row + y + r * DOWN;
        if (row >= call.queries) continue;
        EACH(c, OWN_COLUMNS) {
            uint column = x + c * ACROSS;
            if (column < WIDTH / 4) outputs[(place.head_row + row) * (WIDTH / 4) + column] = sums[r][c] * reciprocal(row_sum[r]);
        }
        if (x == 0) stats[place.head_row + row] = vec2(row_max[r], row_sum[r]);
    }
}
