"""The other methods of the STATIC paper, written from its descriptions.

Each `prepare(sorted_ids, vocab_size)` returns `(search, data)`, where `search(data, table, first_logits,
beam_size)` gives tokens [B, K, L] and scores [B, K], best first, under the lookup model.
"""
