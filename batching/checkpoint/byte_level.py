"""A byte-level vocabulary writes printable bytes as themselves, and the others as the characters from 256 up."""

_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHER_BYTES = sorted(set(range(256)) - set(_PRINTABLE_BYTES))

CHARACTER_OF_BYTE = {byte: chr(byte) for byte in _PRINTABLE_BYTES}
CHARACTER_OF_BYTE |= {byte: chr(256 + index) for index, byte in enumerate(_OTHER_BYTES)}
BYTE_OF_CHARACTER = {character: byte for byte, character in CHARACTER_OF_BYTE.items()}
