//! What CPython's public API says of the calling thread.

use libloading::os::unix::Library;
use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_long};

const MOST_FRAMES: usize = 12;

/// Fields are addresses, unless they say otherwise. The objects live as long as the frames do.
pub struct Sample {
    /// The 12 of Python 3.12.
    pub minor_version: u32,
    pub runtime: Option<usize>,
    pub interpreter: usize,
    pub newest_thread: usize,
    pub thread: usize,
    pub code_type: usize,
    pub sizes: BasicSizes,
    /// The innermost first.
    pub frames: Vec<KnownFrame>,
}

/// The `__basicsize__` of some types.
pub struct BasicSizes {
    pub object: usize,
    pub code: usize,
    pub text: usize,
    pub bytes: usize,
}

pub struct KnownFrame {
    pub object: usize,
    pub code: usize,
    pub file: usize,
    pub name: usize,
    /// Where the UTF-8 of `name` lies, and what it says.
    pub name_data: usize,
    pub function: String,
    pub line_table: usize,
    pub first_line: usize,
    pub line: usize,
    /// In bytes from the start of the bytecode.
    pub instruction: usize,
}

/// Calls a function of the interpreter, or returns `None` from the caller if there is no such one.
macro_rules! call {
    ($api:expr, $name:ident($($argument:expr => $type:ty),*) -> $result:ty) => {{
        // SAFETY: the types are those of CPython's headers, and an `Api` implies the GIL.
        unsafe {
            let name = stringify!($name).as_bytes();
            $api.library.get::<unsafe extern "C" fn($($type),*) -> $result>(name).ok()?($($argument),*)
        }
    }};
}

impl Sample {
    /// # Safety
    /// This thread holds the GIL.
    pub unsafe fn take() -> Option<Self> {
        let api = Api { library: Library::this(), owned: RefCell::default() };
        let sample = api.sample();
        api.release()?;
        sample
    }
}

struct Api {
    library: Library,
    owned: RefCell<Vec<usize>>,
}

impl Api {
    fn sample(&self) -> Option<Sample> {
        let version = text(call!(self, Py_GetVersion() -> *const c_char))?;
        let thread = call!(self, PyThreadState_Get() -> usize);
        let interpreter = call!(self, PyInterpreterState_Get() -> usize);
        let top = Some(call!(self, PyEval_GetFrame() -> usize)).filter(|&frame| frame != 0);
        let callers = std::iter::successors(top, |&frame| self.attribute(frame, c"f_back"));
        let frames: Vec<_> = callers.take(MOST_FRAMES).map_while(|it| self.frame(it)).collect();

        let first = frames.first()?;
        let size_of = |class| self.number(class, c"__basicsize__");
        let class = |object| self.attribute(object, c"__class__");
        let code_type = class(first.code)?;
        let sizes = BasicSizes {
            object: size_of(self.attribute(code_type, c"__base__")?)?,
            code: size_of(code_type)?,
            text: size_of(class(first.name)?)?,
            bytes: size_of(class(first.line_table)?)?,
        };
        // SAFETY: only the address is taken.
        let runtime = unsafe { self.library.get::<*const u8>(b"_PyRuntime".as_slice()) };
        Some(Sample {
            minor_version: version.split('.').nth(1)?.parse().ok()?,
            runtime: runtime.ok().map(|symbol| *symbol as usize),
            newest_thread: call!(self, PyInterpreterState_ThreadHead(interpreter => usize) -> usize),
            interpreter,
            thread,
            code_type,
            sizes,
            frames,
        })
    }

    fn frame(&self, object: usize) -> Option<KnownFrame> {
        let code = self.attribute(object, c"f_code")?;
        let name = self.attribute(code, c"co_name")?;
        let name_data = call!(self, PyUnicode_AsUTF8(name => usize) -> *const c_char);
        Some(KnownFrame {
            function: text(name_data)?,
            file: self.attribute(code, c"co_filename")?,
            line_table: self.attribute(code, c"co_linetable")?,
            first_line: self.number(code, c"co_firstlineno")?,
            line: self.number(object, c"f_lineno")?,
            instruction: self.number(object, c"f_lasti")?,
            name_data: name_data as usize,
            object,
            code,
            name,
        })
    }

    fn attribute(&self, object: usize, name: &CStr) -> Option<usize> {
        let name = name.as_ptr();
        let value =
            call!(self, PyObject_GetAttrString(object => usize, name => *const c_char) -> usize);
        if value == 0 {
            call!(self, PyErr_Clear() -> ());
            return None;
        }
        self.owned.borrow_mut().push(value);
        Some(value)
    }

    fn number(&self, object: usize, name: &CStr) -> Option<usize> {
        let value = self.attribute(object, name)?;
        call!(self, PyLong_AsLong(value => usize) -> c_long).try_into().ok()
    }

    fn release(self) -> Option<()> {
        call!(self, PyErr_Clear() -> ());
        for object in self.owned.take() {
            call!(self, Py_DecRef(object => usize) -> ());
        }
        Some(())
    }
}

fn text(pointer: *const c_char) -> Option<String> {
    // SAFETY: the interpreter gave the pointer for a C string that is still alive.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into())
}
