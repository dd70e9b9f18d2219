//! Where this interpreter keeps what a stack is made of. Each offset is found by looking for a
//! value that the sample gives.

use crate::memory::{Block, Memory, WORD};
use crate::sample::{KnownFrame, Sample};

/// How far into each structure its fields are looked for.
pub const FRAME_BYTES: usize = 128;
const THREAD_BYTES: usize = 256;
const INTERPRETER_BYTES: usize = 64 << 10;
const RUNTIME_BYTES: usize = 512 << 10;

/// The bits of a string's state that say: one byte a character, stored inline, all ASCII.
const COMPACT_ASCII: u32 = 0b11001;

pub struct Layout {
    /// The address of the pointer to the newest thread.
    pub threads: usize,
    /// The address of the GIL's last holder, which is followed by whether it is locked.
    pub gil: Option<usize>,
    /// The offsets that lead from a thread to its innermost frame.
    pub to_frame: Vec<usize>,
    /// The size of the header of every object. The type is its last word.
    pub header: usize,
    pub frame: FrameLayout,
    pub code: CodeLayout,
    pub text: TextLayout,
    pub bytes_data: usize,
}

pub struct FrameLayout {
    pub code: usize,
    pub caller: usize,
    pub instruction: Instruction,
}

#[derive(Clone, Copy)]
pub enum Instruction {
    /// Python 3.10 counts two-byte units.
    Index { at: usize },
    /// Later ones point into the code object, whose bytecode starts at `start`.
    Pointer { at: usize, start: usize },
}

pub struct CodeLayout {
    pub class: usize,
    pub bytes: usize,
    pub file: usize,
    pub name: usize,
    pub line_table: usize,
    pub first_line: usize,
}

pub struct TextLayout {
    pub class: usize,
    /// Where the state is, and how many of its bits come before the width of a character.
    pub state: usize,
    pub shift: u32,
    pub ascii_data: usize,
    pub other_data: usize,
}

/// Since Python 3.14 a frame's references carry flags in their low bits.
pub fn untagged(reference: usize) -> usize {
    reference & !(WORD - 1)
}

impl Layout {
    pub fn measure(sample: &Sample, memory: &Memory) -> Option<Self> {
        let frames = sample.frames.iter().map(|known| frame_address(sample, known, memory));
        let frames = frames.collect::<Option<Vec<_>>>()?;
        let interpreter = memory.read(sample.interpreter, INTERPRETER_BYTES);
        Some(Self {
            threads: sample.interpreter + interpreter.find(sample.newest_thread)?,
            gil: find_gil(sample, memory),
            to_frame: path_to_frame(sample.thread, frames[0], memory)?,
            header: sample.sizes.object,
            frame: FrameLayout::measure(sample, &frames, memory)?,
            code: CodeLayout::measure(sample, memory)?,
            text: TextLayout::measure(sample, memory)?,
            bytes_data: sample.sizes.bytes - 1,
        })
    }
}

/// Since Python 3.11 a frame object only points to the frame that the interpreter runs.
fn frame_address(sample: &Sample, known: &KnownFrame, memory: &Memory) -> Option<usize> {
    if sample.minor_version < 11 {
        return Some(known.object);
    }
    let holds_code = |&candidate: &usize| {
        memory.read(candidate, FRAME_BYTES).words().any(|(_, word)| untagged(word) == known.code)
    };
    let object = memory.read(known.object + sample.sizes.object, FRAME_BYTES);
    object.words().map(|(_, word)| word).find(holds_code)
}

/// Python 3.11 and 3.12 go by way of a structure on the C stack.
fn path_to_frame(thread: usize, frame: usize, memory: &Memory) -> Option<Vec<usize>> {
    let thread = memory.read(thread, THREAD_BYTES);
    let indirect = |(first, word)| Some(vec![first, memory.read(word, 2 * WORD).find(frame)?]);
    thread.find(frame).map(|offset| vec![offset]).or_else(|| thread.words().find_map(indirect))
}

/// The GIL starts with its switch interval in microseconds, its last holder and its lock.
fn find_gil(sample: &Sample, memory: &Memory) -> Option<usize> {
    let runtime = memory.read(sample.runtime?, RUNTIME_BYTES);
    let (offset, _) = runtime.words().find(|&(offset, word)| {
        (1..1 << 30).contains(&word)
            && runtime.word(offset + WORD) == Some(sample.thread)
            && runtime.int(offset + 2 * WORD) == Some(1)
    })?;
    Some(sample.runtime? + offset + WORD)
}

/// The first offset at which `fits` holds for the block of every known frame.
fn common_offset(
    sample: &Sample,
    blocks: &[Block],
    fits: impl Fn(&KnownFrame, &Block, usize) -> Option<bool>,
) -> Option<usize> {
    (0..blocks[0].0.len()).step_by(size_of::<u32>()).find(|&offset| {
        sample.frames.iter().zip(blocks).all(|(known, it)| fits(known, it, offset) == Some(true))
    })
}

impl FrameLayout {
    fn measure(sample: &Sample, frames: &[usize], memory: &Memory) -> Option<Self> {
        let blocks: Vec<_> = frames.iter().map(|&frame| memory.read(frame, FRAME_BYTES)).collect();
        let instruction = if sample.minor_version < 11 {
            let at = common_offset(sample, &blocks, |known, frame, at| {
                Some(frame.int(at)? as usize * 2 == known.instruction)
            })?;
            Instruction::Index { at }
        } else {
            let start = sample.sizes.code;
            let at = common_offset(sample, &blocks, |known, frame, at| {
                Some(frame.word(at)? == known.code + start + known.instruction)
            })?;
            Instruction::Pointer { at, start }
        };
        let code = common_offset(sample, &blocks, |known, frame, at| {
            Some(untagged(frame.word(at)?) == known.code)
        })?;
        // A hidden frame lies between two where C code made the call.
        let links = blocks.iter().zip(&frames[1..]).filter_map(|(it, &caller)| it.find(caller));
        Some(Self { code, caller: links.min()?, instruction })
    }
}

impl CodeLayout {
    fn measure(sample: &Sample, memory: &Memory) -> Option<Self> {
        let bytes = sample.sizes.code;
        let blocks: Vec<_> = sample.frames.iter().map(|it| memory.read(it.code, bytes)).collect();
        let pointer = |value: fn(&KnownFrame) -> usize| {
            common_offset(sample, &blocks, |known, code, at| Some(code.word(at)? == value(known)))
        };
        Some(Self {
            class: sample.code_type,
            bytes,
            file: pointer(|known| known.file)?,
            name: pointer(|known| known.name)?,
            line_table: pointer(|known| known.line_table)?,
            first_line: common_offset(sample, &blocks, |known, code, at| {
                Some(code.int(at)? as usize == known.first_line)
            })?,
        })
    }
}

impl TextLayout {
    fn measure(sample: &Sample, memory: &Memory) -> Option<Self> {
        let known = sample.frames.iter().find(|known| known.function.is_ascii())?;
        // After the length and the hash.
        let state = sample.sizes.object + 2 * WORD;
        let bits = memory.read(known.name + state, size_of::<u32>()).int(0)?;
        Some(Self {
            class: memory.word(known.name, sample.sizes.object - WORD)?,
            state,
            shift: (2..16).find(|shift| bits >> shift & 0b11111 == COMPACT_ASCII)?,
            ascii_data: known.name_data.checked_sub(known.name)?,
            // In place of the pointer that a string has when its data lies elsewhere.
            other_data: sample.sizes.text - WORD,
        })
    }
}
