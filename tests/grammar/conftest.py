import pytest
import tokenizers


@pytest.fixture(scope="module")
def tokenizer(tokenizer_file):
    return tokenizers.Tokenizer.from_file(tokenizer_file)
