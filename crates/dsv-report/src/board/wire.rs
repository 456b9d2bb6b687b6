//! The bytes of an event file: protocol buffer messages, each framed as a TFRecord.

/// A protocol buffer message. Each method appends one field, given its number.
#[derive(Default)]
pub struct Message(Vec<u8>);

/// How a field's value is laid out.
enum WireType {
    Varint = 0,
    EightBytes = 1,
    Delimited = 2,
    FourBytes = 5,
}

impl Message {
    pub fn integer(self, field: u64, value: u64) -> Self {
        self.key(field, WireType::Varint).varint(value)
    }

    pub fn double(self, field: u64, value: f64) -> Self {
        self.key(field, WireType::EightBytes)
            .raw(&value.to_le_bytes())
    }

    pub fn float(self, field: u64, value: f32) -> Self {
        self.key(field, WireType::FourBytes)
            .raw(&value.to_le_bytes())
    }

    pub fn bytes(self, field: u64, value: &[u8]) -> Self {
        self.key(field, WireType::Delimited)
            .varint(value.len() as u64)
            .raw(value)
    }

    pub fn message(self, field: u64, value: Self) -> Self {
        self.bytes(field, &value.0)
    }

    /// The message's length and then its bytes, each followed by a checksum.
    pub fn record(&self) -> Vec<u8> {
        let length = (self.0.len() as u64).to_le_bytes();
        [&length[..], &checksum(&length), &self.0, &checksum(&self.0)].concat()
    }

    fn key(self, field: u64, wire_type: WireType) -> Self {
        self.varint(field << 3 | wire_type as u64)
    }

    fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.raw(&[value as u8])
    }

    fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }
}

/// TFRecord's masked CRC-32C.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    const MASK: u32 = 0xa282_ead8;
    crc32c::crc32c(bytes)
        .rotate_right(15)
        .wrapping_add(MASK)
        .to_le_bytes()
}
