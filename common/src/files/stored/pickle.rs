//! Python's pickle format, read as data. A call is recorded and never made.
//!
//! The opcodes are those of CPython's `pickletools`, for the binary protocols 1 to 5.

use std::collections::HashMap;
use std::io::{Error, ErrorKind, Read, Result};

/// A checkpoint takes about 30 opcodes for each tensor. This bounds time and memory.
const MAX_OPCODES: usize = 8_000_000;

/// An object's place in its [`Pickle`]. Objects refer to each other by it, so sharing and cycles cost nothing.
pub(super) type Id = usize;

pub(super) enum Object {
    None,
    Bool(bool),
    Int(i64),
    Text(String),
    Bytes(Vec<u8>),
    /// A list or a tuple.
    List(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    /// A class or a function, as `module.name`.
    Global(String),
    /// What a call would have returned, with the items and the state that it was then given.
    Call {
        function: Id,
        arguments: Id,
        items: Vec<Id>,
        state: Option<Id>,
    },
    /// A reference to something outside the pickle.
    Persistent(Id),
    /// A float, a set or a large integer.
    Other,
}

pub(super) struct Pickle {
    pub(super) objects: Vec<Object>,
    pub(super) root: Id,
}

impl Pickle {
    /// Reads one pickle, and nothing after it.
    pub(super) fn read(input: impl Read) -> Result<Self> {
        let mut machine = Machine {
            input,
            objects: Vec::new(),
            stack: Vec::new(),
            marks: Vec::new(),
            memo: HashMap::new(),
        };
        for _ in 0..MAX_OPCODES {
            let [opcode] = machine.array()?;
            if opcode == b'.' {
                return Ok(Self { root: machine.pop()?, objects: machine.objects });
            }
            machine.step(opcode)?;
        }
        Err(Error::other(format!("its pickle has more than {MAX_OPCODES} opcodes")))
    }

    pub(super) fn text(&self, id: Id) -> Option<&str> {
        match &self.objects[id] {
            Object::Text(text) => Some(text),
            _ => None,
        }
    }

    pub(super) fn global(&self, id: Id) -> Option<&str> {
        match &self.objects[id] {
            Object::Global(name) => Some(name),
            _ => None,
        }
    }

    pub(super) fn size(&self, id: Id) -> Option<usize> {
        match self.objects[id] {
            Object::Int(value) => value.try_into().ok(),
            _ => None,
        }
    }

    pub(super) fn list(&self, id: Id) -> Option<&[Id]> {
        match &self.objects[id] {
            Object::List(items) => Some(items),
            _ => None,
        }
    }

    /// The keys and values of a dict, or of an object that was filled like one, such as an `OrderedDict`.
    pub(super) fn items(&self, id: Id) -> &[[Id; 2]] {
        match &self.objects[id] {
            Object::Dict(items) | Object::Call { items, .. } => items.as_chunks().0,
            _ => &[],
        }
    }

    pub(super) fn item(&self, id: Id, key: &str) -> Option<Id> {
        self.items(id).iter().find(|[own, _]| self.text(*own) == Some(key)).map(|[_, value]| *value)
    }
}

struct Machine<R> {
    input: R,
    objects: Vec<Object>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

impl<R: Read> Machine<R> {
    fn step(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            // PROTO, FRAME
            0x80 => _ = self.unsigned(1)?,
            0x95 => _ = self.unsigned(8)?,
            // MARK, POP, POP_MARK
            b'(' => self.marks.push(self.stack.len()),
            b'0' => _ = self.pop()?,
            b'1' => _ = self.pop_to_mark()?,
            // BINPUT, LONG_BINPUT, MEMOIZE
            b'q' | b'r' | 0x94 => {
                let key = match opcode {
                    b'q' => self.unsigned(1)?,
                    b'r' => self.unsigned(4)?,
                    _ => self.memo.len() as u64,
                };
                self.memo.insert(key, self.top()?);
            }
            // BINGET, LONG_BINGET
            b'h' | b'j' => {
                let key = self.unsigned(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key).ok_or_else(malformed)?);
            }
            // APPEND, APPENDS, ADDITEMS
            b'a' | b'e' | 0x90 => {
                let new = if opcode == b'a' { self.pop_last(1)? } else { self.pop_to_mark()? };
                let top = self.top()?;
                if let Object::List(items) = &mut self.objects[top] {
                    items.extend(new);
                }
            }
            // SETITEM, SETITEMS
            b's' | b'u' => {
                let new = if opcode == b's' { self.pop_last(2)? } else { self.pop_to_mark()? };
                let top = self.top()?;
                match &mut self.objects[top] {
                    Object::Dict(items) | Object::Call { items, .. } if new.len() % 2 == 0 => {
                        items.extend(new)
                    }
                    _ => return Err(malformed()),
                }
            }
            // BUILD
            b'b' => {
                let (new, top) = (self.pop()?, self.top()?);
                if let Object::Call { state, .. } = &mut self.objects[top] {
                    *state = Some(new);
                }
            }
            _ => {
                let object = self.create(opcode)?;
                self.stack.push(self.objects.len());
                self.objects.push(object);
            }
        }
        Ok(())
    }

    /// The object that an opcode makes.
    fn create(&mut self, opcode: u8) -> Result<Object> {
        Ok(match opcode {
            // NONE, EMPTY_SET, FROZENSET, BINFLOAT
            b'N' => Object::None,
            0x8f => Object::Other,
            0x91 => self.pop_to_mark().map(|_| Object::Other)?,
            b'G' => self.unsigned(8).map(|_| Object::Other)?,
            // NEWTRUE, NEWFALSE
            0x88 | 0x89 => Object::Bool(opcode == 0x88),
            // BININT1, BININT2, BININT, LONG1, LONG4, INT, LONG
            b'K' => Object::Int(self.unsigned(1)? as i64),
            b'M' => Object::Int(self.unsigned(2)? as i64),
            b'J' => Object::Int(i32::from_le_bytes(self.array()?).into()),
            0x8a => signed(&self.counted(1)?),
            0x8b => signed(&self.counted(4)?),
            b'I' | b'L' => match self.line()?.trim_end_matches('L') {
                "00" => Object::Bool(false),
                "01" => Object::Bool(true),
                digits => digits.parse().map_or(Object::Other, Object::Int),
            },
            // SHORT_BINUNICODE, BINUNICODE, BINUNICODE8, and Python 2's SHORT_BINSTRING and BINSTRING
            0x8c | b'U' => text(&self.counted(1)?),
            b'X' | b'T' => text(&self.counted(4)?),
            0x8d => text(&self.counted(8)?),
            // SHORT_BINBYTES, BINBYTES, BINBYTES8, BYTEARRAY8
            b'C' => Object::Bytes(self.counted(1)?),
            b'B' => Object::Bytes(self.counted(4)?),
            0x8e | 0x96 => Object::Bytes(self.counted(8)?),
            // EMPTY_LIST, EMPTY_TUPLE, LIST, TUPLE, TUPLE1 to TUPLE3, EMPTY_DICT, DICT
            b']' | b')' => Object::List(Vec::new()),
            b'l' | b't' => Object::List(self.pop_to_mark()?),
            0x85..=0x87 => Object::List(self.pop_last(usize::from(opcode - 0x84))?),
            b'}' => Object::Dict(Vec::new()),
            b'd' => Object::Dict(self.pop_to_mark()?),
            // GLOBAL, STACK_GLOBAL
            b'c' => Object::Global(format!("{}.{}", self.line()?, self.line()?)),
            0x93 => {
                let (name, module) = (self.pop()?, self.pop()?);
                match (&self.objects[module], &self.objects[name]) {
                    (Object::Text(module), Object::Text(name)) => {
                        Object::Global(format!("{module:.60}.{name:.60}"))
                    }
                    _ => return Err(malformed()),
                }
            }
            // REDUCE, NEWOBJ, NEWOBJ_EX
            b'R' | 0x81 | 0x92 => {
                let parts = self.pop_last(if opcode == 0x92 { 3 } else { 2 })?;
                Object::Call { function: parts[0], arguments: parts[1], items: Vec::new(), state: None }
            }
            // BINPERSID
            b'Q' => Object::Persistent(self.pop()?),
            _ => return Err(Error::other(format!("its pickle has the unknown opcode {opcode:#04x}"))),
        })
    }

    fn top(&self) -> Result<Id> {
        self.stack.last().copied().ok_or_else(malformed)
    }

    fn pop(&mut self) -> Result<Id> {
        self.stack.pop().ok_or_else(malformed)
    }

    fn pop_last(&mut self, count: usize) -> Result<Vec<Id>> {
        let start = self.stack.len().checked_sub(count).ok_or_else(malformed)?;
        Ok(self.stack.split_off(start))
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Id>> {
        let start = self.marks.pop().filter(|&start| start <= self.stack.len()).ok_or_else(malformed)?;
        Ok(self.stack.split_off(start))
    }

    fn array<const SIZE: usize>(&mut self) -> Result<[u8; SIZE]> {
        let mut bytes = [0; SIZE];
        self.input.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    fn unsigned(&mut self, size: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        self.input.read_exact(&mut bytes[..size])?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Bytes that follow their count, which takes `size` bytes. A false count allocates nothing.
    fn counted(&mut self, size: usize) -> Result<Vec<u8>> {
        let (count, mut bytes) = (self.unsigned(size)?, Vec::new());
        if (&mut self.input).take(count).read_to_end(&mut bytes)? as u64 != count {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        Ok(bytes)
    }

    fn line(&mut self) -> Result<String> {
        let mut bytes = Vec::new();
        loop {
            match self.array()? {
                [b'\n'] => return Ok(String::from_utf8_lossy(&bytes).into_owned()),
                [byte] => bytes.push(byte),
            }
        }
    }
}

fn malformed() -> Error {
    Error::other("its pickle is malformed")
}

fn text(bytes: &[u8]) -> Object {
    Object::Text(String::from_utf8_lossy(bytes).into_owned())
}

/// An integer in two's complement, of any length.
fn signed(bytes: &[u8]) -> Object {
    let is_negative = bytes.last().is_some_and(|last| last & 0x80 != 0);
    let mut widened = [if is_negative { 0xff } else { 0 }; 8];
    let Some(low) = widened.get_mut(..bytes.len()) else { return Object::Other };
    low.copy_from_slice(bytes);
    Object::Int(i64::from_le_bytes(widened))
}
