//! From an instruction to its source line, by a code object's `co_linetable`. Any bytes may come.

/// Python 3.10: pairs of a length in bytes and a signed step in lines.
pub fn in_line_table(table: &[u8], first_line: u32, instruction: usize) -> Option<u32> {
    const NO_LINE: i8 = i8::MIN;
    let (mut line, mut end) = (first_line, 0);
    for &[length, step] in table.as_chunks().0 {
        let step = Some(step as i8).filter(|&step| step != NO_LINE);
        line = line.wrapping_add_signed(step.unwrap_or(0).into());
        end += usize::from(length);
        if instruction < end {
            return step.map(|_| line);
        }
    }
    None
}

/// Later versions: entries whose first byte alone has its top bit set, and gives a form and a
/// length.
pub fn in_location_table(table: &[u8], first_line: u32, instruction: usize) -> Option<u32> {
    let (mut line, mut end) = (first_line, 0);
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        let step = match entry[0] >> 3 & 15 {
            0..=9 => Some(0),
            form @ 10..=12 => Some(i32::from(form) - 10),
            13 | 14 => Some(signed_varint(&entry[1..])),
            _ => None,
        };
        line = line.wrapping_add_signed(step.unwrap_or(0));
        end += 2 * (usize::from(entry[0] & 7) + 1);
        if instruction < end {
            return step.map(|_| line);
        }
    }
    None
}

/// Six bits a byte, the low ones first, and the sign lowest of all.
fn signed_varint(bytes: &[u8]) -> i32 {
    let digits = bytes.split_inclusive(|byte| byte & 64 == 0).next().unwrap_or_default();
    let value = digits.iter().rev().fold(0u32, |value, byte| value << 6 | u32::from(byte & 63));
    if value & 1 == 1 { -((value >> 1) as i32) } else { (value >> 1) as i32 }
}
