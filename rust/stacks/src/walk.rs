//! One pass over the threads and their frames. Nothing that is read is trusted.

use crate::layout::{FRAME_BYTES, Instruction, Layout, untagged};
use crate::lines;
use crate::memory::{Block, Memory, WORD};
use rsccl_core::watch::{Frame, RawThread};
use std::collections::HashMap;

/// A torn list may be a ring, and a torn length anything.
const MOST_THREADS: usize = 4096;
const MOST_FRAMES: usize = 1000;
const MOST_FRAMES_IN_ALL: usize = 10_000;
const MOST_READINGS: usize = 10;
const LONGEST_TEXT: usize = 1024;
const LONGEST_LINE_TABLE: usize = 1 << 20;

/// A thread's state starts with the pointers to the newer and the older one.
const OLDER_THREAD: usize = WORD;

pub struct Walk<'a> {
    layout: &'a Layout,
    memory: &'a Memory,
    codes: HashMap<usize, Option<Code>>,
    frames_left: usize,
}

struct Code {
    file: String,
    name: String,
    first_line: u32,
    line_table: Vec<u8>,
}

impl<'a> Walk<'a> {
    pub fn new(layout: &'a Layout, memory: &'a Memory) -> Self {
        Self { layout, memory, codes: HashMap::new(), frames_left: MOST_FRAMES_IN_ALL }
    }

    pub fn threads(mut self) -> Vec<RawThread> {
        let memory = self.memory;
        let states = self.thread_states();
        let gil = self.layout.gil.map(|gil| memory.read(gil, 2 * WORD));
        let holder = gil.filter(|gil| gil.int(WORD) == Some(1)).and_then(|gil| gil.word(0));
        let threads = states.into_iter().rev().enumerate().map(|(age, state)| RawThread {
            is_main: age == 0,
            holds_gil: holder == Some(state),
            frames: self.confirmed_frames(state),
        });
        threads.filter(|thread| !thread.frames.is_empty()).collect()
    }

    /// The newest first. A thread that ends during a reading cuts it short, so two must agree.
    fn thread_states(&self) -> Vec<usize> {
        let follow = |addr, offset| self.memory.word(addr, offset).filter(|&word| word != 0);
        let mut earlier = Vec::new();
        for _ in 0..MOST_READINGS {
            let newest = follow(self.layout.threads, 0);
            let states = std::iter::successors(newest, |&state| follow(state, OLDER_THREAD));
            let states: Vec<_> = states.take(MOST_THREADS).collect();
            if states == earlier {
                return states;
            }
            earlier = states;
        }
        Vec::new()
    }

    /// The outer frames that two readings agree on. A running thread may free a frame's strings in
    /// the middle of one, and what takes their place could be a value, which must never be shown.
    fn confirmed_frames(&mut self, thread: usize) -> Vec<Frame> {
        let mut earlier = self.frames(thread);
        for _ in 0..MOST_READINGS {
            let mut frames = self.frames(thread);
            let pairs = frames.iter().rev().zip(earlier.iter().rev());
            let agreed =
                pairs.take_while(|(a, b)| (&a.file, &a.function) == (&b.file, &b.function));
            if let count @ 1.. = agreed.count() {
                return frames.split_off(frames.len() - count);
            }
            earlier = frames;
        }
        Vec::new()
    }

    /// The innermost first.
    pub fn frames(&mut self, thread: usize) -> Vec<Frame> {
        let (layout, memory) = (self.layout, self.memory);
        let mut next = layout.to_frame.iter().try_fold(thread, |addr, &at| memory.word(addr, at));
        let mut frames = Vec::new();
        self.codes.clear();
        for _ in 0..MOST_FRAMES.min(self.frames_left) {
            let Some(addr @ 1..) = next else { break };
            let frame = memory.read(addr, FRAME_BYTES);
            frames.extend(self.frame(&frame));
            next = frame.word(layout.frame.caller);
            self.frames_left -= 1;
        }
        frames
    }

    /// The interpreter's hidden frames have no code, or no line.
    fn frame(&mut self, frame: &Block) -> Option<Frame> {
        let addr = untagged(frame.word(self.layout.frame.code)?);
        if !self.codes.contains_key(&addr) {
            self.codes.insert(addr, self.code(addr));
        }
        let Code { file, name, first_line, line_table } = self.codes[&addr].as_ref()?;
        let line = match self.layout.frame.instruction {
            Instruction::Index { at } => {
                lines::in_line_table(line_table, *first_line, 2 * frame.int(at)? as usize)
            }
            Instruction::Pointer { at, start } => {
                let instruction = frame.word(at)?.wrapping_sub(addr).wrapping_sub(start);
                lines::in_location_table(line_table, *first_line, instruction)
            }
        }?;
        Some(Frame { file: file.clone(), line, function: name.clone() })
    }

    fn code(&self, addr: usize) -> Option<Code> {
        let Layout { header, code: layout, bytes_data, .. } = self.layout;
        let code = self.memory.read(addr, layout.bytes);
        if code.word(header - WORD)? != layout.class {
            return None;
        }
        let table = code.word(layout.line_table)?;
        let length = self.memory.word(table, *header)?.min(LONGEST_LINE_TABLE);
        Some(Code {
            file: self.text(code.word(layout.file)?)?,
            name: self.text(code.word(layout.name)?)?,
            first_line: code.int(layout.first_line)?,
            line_table: self.memory.read(table.wrapping_add(*bytes_data), length).0,
        })
    }

    fn text(&self, addr: usize) -> Option<String> {
        let Layout { header, text: layout, .. } = self.layout;
        let object = self.memory.read(addr, layout.ascii_data);
        if object.word(header - WORD)? != layout.class {
            return None;
        }
        let state = object.int(layout.state)? >> layout.shift;
        let (width, is_compact, is_ascii) = ((state & 7) as usize, state & 8 != 0, state & 16 != 0);
        if !is_compact || !matches!(width, 1 | 2 | 4) {
            return None;
        }
        let data = addr.wrapping_add(if is_ascii { layout.ascii_data } else { layout.other_data });
        let bytes = self.memory.read(data, width * object.word(*header)?.min(LONGEST_TEXT)).0;
        let character = |unit: &[u8]| {
            let code = unit.iter().rev().fold(0, |code, &byte| code << 8 | u32::from(byte));
            char::from_u32(code)
                .filter(|it| !it.is_control())
                .unwrap_or(char::REPLACEMENT_CHARACTER)
        };
        Some(bytes.chunks_exact(width).map(character).collect())
    }
}
