"""What every layer needs: errors, limits, checks of arguments, packed bits, progress bars and layouts."""

from static_dist._base._arrays import (
    U32,
    WORD_BITS,
    bit_at,
    bits_before_words,
    count_bits_below,
    deposit_bits,
    first_bits,
    mask_words,
    moved_bits,
    pack_bits,
    pack_flags,
    shifted_bits,
    single_bit,
    spans,
    unpack_bits,
)
from static_dist._base._checks import (
    MAX_LENGTH,
    MAX_VOCAB_SIZE,
    DamagedIndexError,
    RowName,
    as_item_ids,
    as_table,
    check_end_token,
    check_integer,
    check_rows,
    check_subset_names,
    check_tokens,
    check_vocab_size,
    format_size,
    is_integer,
    parse_size,
    per_level,
    row_number,
    unique_keys,
)
from static_dist._base._layout import Layout, Read, flatten_beams
from static_dist._base._pages import (
    PAGE_TOKENS,
    PageSlots,
    PromptCounters,
    count_pages,
    page_names,
    pages_within,
)
from static_dist._base._process import (
    AbandonedError,
    Patience,
    clock_minute,
    optional,
    progress_bar,
    shared_minute,
    stopped_clock,
    write_synced,
)
from static_dist._base._pytrees import ArraysAndSettings, Setting, static
from static_dist._base._token_layout import TokenLayout
