// What the shaders share: the buffers, the place of a workgroup, masks, and the softmax's arithmetic.
//
// Tensors are dense (heads, length, columns), with columns padded to a multiple of 8, or 16 in int8. The output is fp32.

#extension GL_EXT_control_flow_attributes : require
#define EACH(index, count) [[unroll]] for (uint index = 0; index < count; index++)

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint DEPTH = 64;  // columns of query and key
layout(constant_id = 2) const uint WIDTH = 64;  // columns of value
layout(constant_id = 3) const uint KEYS = 64;   // per tile
layout(constant_id = 4) const bool MASKED = false;
layout(constant_id = 5) const bool CAUSAL = false;
layout(constant_id = 6) const bool LISTED = false;  // all heads share one table of keys and values, and list their rows

layout(push_constant) uniform Call {
    uint first_block;  // a long call is split between submits
    uint blocks;       // of queries, per head
    uint heads;
    uint group;
    uint queries;
    uint keys;
    int shift;  // the position of query 0
    float scale;
    uint mask_batch_stride;
    uint mask_head_stride;
    uint mask_row_stride;
    uint unmasked;  // the mask is 0 for this many keys
} call;

// In 16-byte words.
layout(binding = 0) readonly buffer Queries { uvec4 query_words[]; };
layout(binding = 1) readonly buffer Keys { uvec4 key_words[]; };
layout(binding = 2) readonly buffer Values { uvec4 value_words[]; };
layout(binding = 3) readonly buffer Mask { float bias[]; };
layout(binding = 4) readonly buffer Lists { uint listed_rows[]; };
layout(binding = 5) writeonly buffer Out { vec4 outputs[]; };
layout(binding = 6) writeonly buffer Stats { vec2 stats[]; };  // each row's maximum and sum

const float LOG2_E = 1.4426950408889634;
// A row's maximum starts here and not at -inf, so that a row with no keys gives 0 and never NaN.
const float LOWEST = -3.4028234664e38;
const float NEG_INF = uintBitsToFloat(0xff800000u);

struct Place {
    uint row;        // the workgroup's first query in its head
    uint head_row;   // the head's first row in the query and output buffers
    uint head_key;   // and in the key and value buffers, or in the lists
    uint head_bias;  // and in the mask
    uint keys;       // how many keys the workgroup's last query sees
};

Place find_place(uint block, uint rows) {
    uint head = block / call.blocks;
    Place place;
    place.row = block % call.blocks * rows;
    place.head_row = head * call.queries;
    place.head_key = head / call.group * call.keys;
    place.head_bias = head / call.heads * call.mask_batch_stride + head % call.heads * call.mask_head_stride;
    place.keys = CAUSAL ? uint(clamp(int(place.row + rows) + call.shift, 0, int(call.keys))) : call.keys;
    return place;
}

// Keys past the end repeat the last one, and their scores are masked.
uint key_row(Place place, uint key) {
    uint at = place.head_key + min(key, call.keys - 1);
    return LISTED ? listed_rows[at] : at;
}

bool needs_masking(Place place, uint first_key) {
    uint stop = first_key + KEYS;
    return (MASKED && stop > call.unmasked) || stop > call.keys || (CAUSAL && int(stop) > int(place.row) + call.shift + 1);
}

float masked(float score, Place place, uint row, uint key) {
    if (key >= call.keys || (CAUSAL && int(key) > int(row) + call.shift)) return NEG_INF;
    return MASKED ? score + bias[place.head_bias + min(row, call.queries - 1) * call.mask_row_stride + key] : score;
}

// Precise, because a large score that is fused into the subtraction differs from itself as the maximum.
float scaled(float product) {
    precise float score = product * call.scale;
    return score;
}

// Scores stay in natural units until here: a mask of the lowest float, times log2(e), would overflow.
float exponent(float score, float row_max) {
    precise float difference = score - row_max;
    return difference * LOG2_E;
}

float weight(float score, float row_max) { return exp2(exponent(score, row_max)); }

float reciprocal(float row_sum) { return row_sum == 0.0 ? 0.0 : 1.0 / row_sum; }
