import random
import zlib

from gpuckpt.core.crc import CRC32, CRC32C, crc32c, mask, unmask


def test_known_values():
    assert crc32c(b"123456789", 0) == 0xE3069283 == unmask(0xC78AB0E5)
    assert (mask(0xE3069283), mask(0)) == (0xC78AB0E5, 0xA282EAD8)


def test_combine_equals_one_pass():
    rng = random.Random(0)
    for size in [0, 1, 2, 3, 255, 4096, 1_000_003]:
        a, b = rng.randbytes(77), rng.randbytes(size)
        assert CRC32C.combine(crc32c(a, 0), crc32c(b, 0), size) == crc32c(a + b, 0)
        assert CRC32.combine(CRC32.update(a, 0), CRC32.update(b, 0), size) == zlib.crc32(a + b)
