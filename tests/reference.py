"""Independent answers, in plain Python. Nothing here uses the library."""

import collections
import math


def children(ids):
    """Each prefix's next tokens."""
    found = collections.defaultdict(set)
    for row in ids:
        row = tuple(map(int, row))
        for depth, token in enumerate(row):
            found[row[:depth]].add(token)
    return found


def items_by_id(ids, item_ids=None):
    found = collections.defaultdict(list)
    for row, item in zip(ids, range(len(ids)) if item_ids is None else item_ids, strict=True):
        found[tuple(map(int, row))].append(item)
    return found


def beam_search(ids, logits_after, widths, *, offsets=None, normalize="vocab", vocab_size=None):
    """[(ID, score)], best first. `logits_after(prefix)` gets the prefix in the model's vocabulary."""
    trie, length = children(ids), len(ids[0])
    widths = [widths] * length if isinstance(widths, int) else widths
    offsets = offsets or [0] * length
    beams = [((), 0.0)]
    for width, offset in zip(widths, offsets, strict=True):
        grown = []
        for prefix, score in beams:
            logits = [float(x) for x in logits_after([a + b for a, b in zip(prefix, offsets, strict=False)])]
            if normalize == "level":
                among = logits[offset : offset + vocab_size]
            else:
                among = logits if normalize == "vocab" else [logits[offset + code] for code in trie[prefix]]
            peak = max(among)
            total = peak + math.log(sum(math.exp(x - peak) for x in among))
            grown += [((*prefix, code), score + logits[offset + code] - total) for code in trie[prefix]]
        beams = sorted(grown, key=lambda beam: (-beam[1], beam[0]))[:width]
    return beams


def log_softmax(logits):
    peak = max(logits)
    total = peak + math.log(sum(math.exp(x - peak) for x in logits))
    return [float(x) - total for x in logits]


def varying_search(ids, end_token, logits_after, width, length_penalty=0):
    """As `beam_search`, for IDs of any lengths. A finished beam competes with the score that it has."""
    trie, beams = children([[*row, end_token] for row in ids]), [((), 0.0)]
    while any(prefix[-1:] != (end_token,) for prefix, _ in beams):
        grown = [beam for beam in beams if beam[0][-1:] == (end_token,)]
        for prefix, score in beams:
            steps = log_softmax(logits_after(prefix))
            grown += [((*prefix, code), score + steps[code]) for code in trie[prefix]]
        beams = sorted(grown, key=lambda beam: (-beam[1] / len(beam[0]) ** length_penalty, beam[0]))[:width]
    return [(prefix[:-1], score / len(prefix) ** length_penalty) for prefix, score in beams]


def sampling_odds(ids, logits_after, temperature=1, top_k=None, top_p=None):
    """For each ID: the model's probability, that of drawing it under the masks, and what the masks kept."""
    trie, odds = children(ids), {}
    for row in set(map(tuple, ids)):
        model = drawn = kept = 1.0
        for depth, token in enumerate(row):
            logits = logits_after(row[:depth])
            chances = [math.exp(x) for x in log_softmax([x / temperature for x in logits])]
            choices = sorted(trie[row[:depth]], key=lambda code: -chances[code])
            kept *= sum(chances[code] for code in choices)
            choices = choices[:top_k]
            total = sum(chances[code] for code in choices)
            while top_p and sum(chances[code] for code in choices[:-1]) >= top_p * total:
                choices.pop()
            model *= math.exp(log_softmax(logits)[token])
            drawn *= (token in choices) * chances[token] / sum(chances[code] for code in choices)
        odds[row] = model, drawn, kept
    return odds


def mapped_search(ids, logits_after, width, token_map, normalize="vocab"):
    """As `beam_search`, where `token_map[level][code]` is each code's token, or -1."""
    trie, beams = children(ids), [((), 0.0)]
    for tokens in token_map:
        grown = []
        for prefix, score in beams:
            logits = logits_after([token_map[level][code] for level, code in enumerate(prefix)])
            allowed = {code: tokens[code] for code in trie[prefix] if tokens[code] >= 0}
            among = {"vocab": range(len(logits)), "level": set(tokens) - {-1}, "allowed": allowed.values()}
            total = sum(math.exp(logits[token]) for token in among[normalize])
            grown += [
                ((*prefix, code), score + float(logits[token]) - math.log(total))
                for code, token in allowed.items()
            ]
        beams = sorted(grown, key=lambda beam: (-beam[1], beam[0]))[:width]
    return beams


def search_by_rule(allows, length, logits_after, width):
    """As `beam_search`, where `allows(prefix)` lists the next codes. A beam with none is dropped."""
    beams = [((), 0.0)]
    for _ in range(length):
        grown = [
            ((*prefix, code), score + log_softmax(logits_after(prefix))[code])
            for prefix, score in beams
            for code in allows(prefix)
        ]
        beams = sorted(grown, key=lambda beam: (-beam[1], beam[0]))[:width]
    return beams
