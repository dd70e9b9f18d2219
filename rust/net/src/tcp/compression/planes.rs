//! Codes one byte of each value in a block.
//!
//! A plane is eight rows. Byte `j` of a *bit row* holds one bit of byte `j` of each, so packing and
//! unpacking are the same few operations on every lane of a vector. Everything here is inlined into
//! functions that are compiled for each instruction set.

pub const VALUES: usize = 1024;
pub type Plane = [u8; VALUES];
/// What precedes a plane's bits.
pub const HEADER: usize = 2;

const ROW: usize = VALUES / 8;
const LOW_BITS: u64 = u64::from_ne_bytes([1; 8]);
type BitRow = [u64; ROW / 8];

/// Takes the next `count` bytes of a buffer that has room for them.
#[inline(always)]
pub fn advance<'a>(output: &mut &'a mut [u8], count: usize) -> &'a mut [u8] {
    output.split_off_mut(..count).expect("the buffer holds the longest code")
}

/// Writes the bits that `mask` selects. Gives a bit row of the values in which all of them are set.
#[inline(always)]
fn pack(plane: &Plane, mask: u8, output: &mut &mut [u8]) -> BitRow {
    let mut all_set = [u64::MAX; ROW / 8];
    for bit in (0..8).filter(|bit| mask >> bit & 1 == 1) {
        let mut bits = BitRow::default();
        for (index, row) in plane.as_chunks::<ROW>().0.iter().enumerate() {
            for (bits, bytes) in bits.iter_mut().zip(row.as_chunks().0) {
                *bits |= (u64::from_le_bytes(*bytes) >> bit & LOW_BITS) << index;
            }
        }
        let packed = advance(output, ROW).as_chunks_mut().0;
        for lane in 0..bits.len() {
            packed[lane] = bits[lane].to_le_bytes();
            all_set[lane] &= bits[lane];
        }
    }
    all_set
}

/// Sets in `plane` the bits that [`pack`] wrote, and gives what that gave.
#[inline(always)]
fn unpack(input: &mut &[u8], mask: u8, plane: &mut Plane) -> Option<BitRow> {
    let mut all_set = [u64::MAX; ROW / 8];
    for bit in (0..8).filter(|bit| mask >> bit & 1 == 1) {
        let (packed, mut bits) = (input.split_off(..ROW)?.as_chunks().0, BitRow::default());
        for lane in 0..bits.len() {
            bits[lane] = u64::from_le_bytes(packed[lane]);
            all_set[lane] &= bits[lane];
        }
        for (index, row) in plane.as_chunks_mut::<ROW>().0.iter_mut().enumerate() {
            for (bits, bytes) in bits.iter().zip(row.as_chunks_mut().0) {
                let set = (bits >> index & LOW_BITS) << bit;
                *bytes = (u64::from_le_bytes(*bytes) | set).to_le_bytes();
            }
        }
    }
    Some(all_set)
}

/// Calls `visit` with the place in the plane of each bit that is set.
#[inline(always)]
fn for_each_set(bits: BitRow, mut visit: impl FnMut(usize) -> Option<()>) -> Option<()> {
    for (lane, mut word) in bits.into_iter().enumerate() {
        while word != 0 {
            let bit = word.trailing_zeros() as usize;
            visit(bit % 8 * ROW + lane * 8 + bit / 8)?;
            word &= word - 1;
        }
    }
    Some(())
}

/// Leaves out the bits that are equal in all values, as those of a float32 that was a bfloat16.
#[inline(always)]
pub fn encode_mantissas(plane: &Plane, output: &mut &mut [u8]) {
    let (any, all) = plane.iter().fold((0, u8::MAX), |(any, all), byte| (any | byte, all & byte));
    let varying = any ^ all;
    advance(output, HEADER).copy_from_slice(&[varying, all]);
    match varying {
        u8::MAX => advance(output, VALUES).copy_from_slice(plane),
        _ => _ = pack(plane, varying, output),
    }
}

#[inline(always)]
pub fn decode_mantissas(input: &mut &[u8], plane: &mut Plane) -> Option<()> {
    let &[varying, all] = input.split_off(..HEADER)? else { return None };
    if varying == u8::MAX {
        plane.copy_from_slice(input.split_off(..VALUES)?);
        return Some(());
    }
    plane.fill(all);
    unpack(input, varying, plane).map(drop)
}

/// Codes each value's distance from the largest in a few bits. The code with all bits set is an
/// *escape*: that value follows the bit rows, whole.
#[inline(always)]
pub fn encode_exponents(plane: &Plane, output: &mut &mut [u8]) {
    let largest = plane.iter().fold(0, |largest, byte| largest.max(*byte));
    let escape = best_escape(plane, largest);
    advance(output, HEADER).copy_from_slice(&[escape, largest]);
    if escape == u8::MAX {
        advance(output, VALUES).copy_from_slice(plane);
    } else if escape > 0 {
        let mut codes = *plane;
        codes.iter_mut().for_each(|code| *code = largest.wrapping_sub(*code).min(escape));
        let escapes = pack(&codes, escape, output);
        for_each_set(escapes, |place| {
            advance(output, 1)[0] = plane[place];
            Some(())
        });
    }
}

/// That of the shortest code. Zero stands for equal values, and all eight bits for a plain plane.
#[inline(always)]
fn best_escape(plane: &Plane, largest: u8) -> u8 {
    const LANES: usize = 64;
    let (mut best, mut least_bytes) = (u8::MAX, VALUES);
    for bits in 1..8 {
        if bits * ROW >= least_bytes {
            break;
        }
        // A count for each lane fits a byte, so the vectors stay whole.
        let (escape, mut counts) = ((1 << bits) - 1, [0_u8; LANES]);
        for bytes in plane.as_chunks::<LANES>().0 {
            for (count, byte) in counts.iter_mut().zip(bytes) {
                *count += u8::from(largest.wrapping_sub(*byte) >= escape);
            }
        }
        let escapes = usize::from(counts.iter().map(|count| u16::from(*count)).sum::<u16>());
        if bits == 1 && escapes == 0 {
            return 0;
        }
        if bits * ROW + escapes < least_bytes {
            (best, least_bytes) = (escape, bits * ROW + escapes);
        }
    }
    best
}

#[inline(always)]
pub fn decode_exponents(input: &mut &[u8], plane: &mut Plane) -> Option<()> {
    let &[escape, largest] = input.split_off(..HEADER)? else { return None };
    match escape {
        0 => plane.fill(largest),
        u8::MAX => plane.copy_from_slice(input.split_off(..VALUES)?),
        _ => {
            plane.fill(0);
            let escapes = unpack(input, escape, plane)?;
            plane.iter_mut().for_each(|code| *code = largest.wrapping_sub(*code));
            for_each_set(escapes, |place| input.split_off_first().map(|it| plane[place] = *it))?;
        }
    }
    Some(())
}
