//! TensorBoard's event files: records in TensorFlow's framing, each of which is one `Event` in protobuf.

use crate::Metric;

const VERSION: &str = "brain.Event:2";
/// CRC-32C's polynomial, reversed.
const CASTAGNOLI: u32 = 0x82f6_3b78;
const CRC_MASK: u32 = 0xa282_ead8;

/// Writes a whole file of scalars.
pub fn event_file(metrics: &[Metric]) -> Vec<u8> {
    let mut file = Vec::new();
    let began = metrics.first().map_or(0, |metric| metric.at);
    add_record(&mut file, &[wall_time(began), bytes_field(3, VERSION.as_bytes())].concat());
    for Metric { name, step, value, at } in metrics {
        let scalar = [bytes_field(1, name.as_bytes()), vec![2 << 3 | 5], (*value as f32).to_le_bytes().into()].concat();
        let summary = bytes_field(5, &bytes_field(1, &scalar));
        add_record(&mut file, &[wall_time(*at), vec![2 << 3], varint(*step), summary].concat());
    }
    file
}

fn wall_time(at: u64) -> Vec<u8> {
    [&[1 << 3 | 1], &(at as f64).to_le_bytes()[..]].concat()
}

fn bytes_field(number: u8, bytes: &[u8]) -> Vec<u8> {
    [&[number << 3 | 2], &varint(bytes.len())[..], bytes].concat()
}

fn varint(mut value: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

fn add_record(file: &mut Vec<u8>, event: &[u8]) {
    for part in [&(event.len() as u64).to_le_bytes(), event] {
        file.extend(part);
        file.extend(crc32c(part).rotate_right(15).wrapping_add(CRC_MASK).to_le_bytes());
    }
}

fn crc32c(bytes: &[u8]) -> u32 {
    let add_bit = |crc: u32, _| if crc & 1 == 1 { crc >> 1 ^ CASTAGNOLI } else { crc >> 1 };
    !bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), add_bit))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_checksum_and_the_varint_have_their_published_values() {
        assert_eq!(crc32c(b"123456789"), 0xe306_9283);
        assert_eq!(varint(150), [0x96, 0x01]);
    }
}
