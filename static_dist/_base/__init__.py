"""What every layer needs: errors, limits, checks of arguments, packed bits, progress bars and layouts."""

from static_dist._base._bits import (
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
    unpack_bits,
)
from static_dist._base._checks import (
    RowName,
    as_item_ids,
    as_table,
    check_end_token,
    check_integer,
    check_rows,
    check_subset_names,
    check_tokens,
    check_vocab_size,
    is_integer,
    per_level,
    row_number,
)
from static_dist._base._errors import DamagedIndexError
from static_dist._base._extras import optional
from static_dist._base._files import unique_keys, write_synced
from static_dist._base._layout import Layout, Read, flatten_beams
from static_dist._base._limits import MAX_LENGTH, MAX_VOCAB_SIZE
from static_dist._base._patience import AbandonedError, Patience
from static_dist._base._progress import progress_bar
from static_dist._base._pytrees import ArraysAndSettings, Setting, static
from static_dist._base._ranges import spans
from static_dist._base._sizes import format_size, parse_size
from static_dist._base._token_layout import TokenLayout
