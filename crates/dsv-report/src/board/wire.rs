//! The bytes of an event file: protocol buffer messages, each framed as a TFRecord. The messages
//! hold the fields of TensorBoard's `event.proto` and `summary.proto` that are written here.

use prost::Message;

#[derive(Clone, Message)]
pub struct Event {
    #[prost(double, tag = "1")]
    pub wall_time: f64,
    #[prost(uint64, tag = "2")]
    pub step: u64,
    #[prost(string, optional, tag = "3")]
    pub file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    pub summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    pub session_log: Option<SessionLog>,
}

#[derive(Clone, Message)]
pub struct SessionLog {
    #[prost(uint32, tag = "1")]
    pub status: u32,
}

#[derive(Clone, Message)]
pub struct Summary {
    #[prost(message, repeated, tag = "1")]
    pub values: Vec<Value>,
}

#[derive(Clone, Message)]
pub struct Value {
    #[prost(string, tag = "1")]
    pub tag: String,
    #[prost(float, optional, tag = "2")]
    pub scalar: Option<f32>,
    #[prost(message, optional, tag = "4")]
    pub image: Option<Image>,
}

#[derive(Clone, Message)]
pub struct Image {
    #[prost(uint32, tag = "1")]
    pub height: u32,
    #[prost(uint32, tag = "2")]
    pub width: u32,
    #[prost(uint32, tag = "3")]
    pub colorspace: u32,
    #[prost(bytes = "vec", tag = "4")]
    pub encoded: Vec<u8>,
}

impl Event {
    /// The message's length and then its bytes, each followed by a checksum.
    pub fn record(&self) -> Vec<u8> {
        let bytes = self.encode_to_vec();
        let length = (bytes.len() as u64).to_le_bytes();
        [&length[..], &checksum(&length), &bytes, &checksum(&bytes)].concat()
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
