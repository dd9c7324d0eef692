// A ticket is a token's index and then, for each turn, a key, a position and a weight's words.
// A thread owns one turn of one token or ticket, and no two threads write one word.
#include "ids.cuh"

// The thread writes its turn on each of the token's tickets. `tickets` arrives filled with -1.
__global__ void write_tickets(const int* expert, const int* turn, const int* position,
                              const int* rank, const int* rank_position, i64 size, i64 topk,
                              const int* weights, i64 words, const int* owner, const int* key,
                              i64 num_experts, const int* starts, i64 num_ranks, int* tickets,
                              i64 num_tickets, int* ticket_map) {
  const i64 turn_words = 2 + words, ticket_words = 1 + topk * turn_words;
  for (i64 i = first_item(); i < size; i += item_stride()) {
    const i64 token = i / topk, first = token * topk;
    const i64 slot = slot_in_turn(turn, first, topk, i - first);
    const int id = slot < 0 ? -1 : expert[slot];
    const int home = within(id, num_experts) ? owner[id] : -1;
    for (i64 j = first; j < first + topk; ++j) {
      const bool goes = within(rank[j], num_ranks) && rank_position[j] >= 0;
      const i64 index = goes ? i64(starts[rank[j]]) + rank_position[j] : -1;
      if (j == i) ticket_map[i] = within(index, num_tickets) ? int(index) : -1;
      if (!within(index, num_tickets)) continue;

      int* ticket = tickets + index * ticket_words;
      int* entry = ticket + 1 + (i - first) * turn_words;
      if (j == i) ticket[0] = int(token);
      if (rank[j] == home) {
        entry[0] = key[id];
        entry[1] = position[slot];
        copy_weight(entry + 2, weights + slot * words, words);
      } else {
        entry[1] = 0;
        zero_weight(entry + 2, words);
      }
    }
  }
}

// `row_weights` arrives zeroed.
__global__ void read_tickets(const int* tickets, i64 num_tickets, i64 topk, i64 words,
                             const int* starts, i64 num_keys, int* tokens, int* rows,
                             int* row_weights, i64 num_rows) {
  const i64 turn_words = 2 + words, ticket_words = 1 + topk * turn_words;
  for (i64 i = first_item(); i < num_tickets; i += item_stride()) {
    tokens[i] = tickets[i * ticket_words];
  }
  for (i64 i = first_item(); i < num_tickets * topk; i += item_stride()) {
    const int* entry = tickets + i / topk * ticket_words + 1 + i % topk * turn_words;
    const bool filled = within(entry[0], num_keys) && entry[1] >= 0;
    const i64 row = filled ? i64(starts[entry[0]]) + entry[1] : -1;
    rows[i] = within(row, num_rows) ? int(row) : -1;
    if (within(row, num_rows)) copy_weight(row_weights + row * words, entry + 2, words);
  }
}
