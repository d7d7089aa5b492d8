//! The tensors that a pickle from `torch.save` describes, and their names.

use std::collections::BTreeMap;
use std::io::{Error, Result};

use super::element::Element;
use super::pickle::{Id, Object, Pickle};
use super::tensor::{MAX_RANK, View};

const MAX_DEPTH: usize = 200;
/// Shared containers can make a small pickle a huge tree. This bounds the objects visited and the bytes of names.
const MAX_WORK: usize = 100_000_000;
/// What a tensor's description takes in memory, roughly.
const WORK_FOR_A_TENSOR: usize = 200;

/// A tensor, as a view of the storage with this key.
pub(super) struct Described {
    pub(super) key: String,
    pub(super) view: View,
    /// The bytes of its name that lead to the dict or the outermost module that holds it.
    pub(super) holder: usize,
}

/// What is below the root of a pickle.
#[derive(Default)]
pub(super) struct Found {
    pub(super) tensors: BTreeMap<String, Described>,
    /// The names of sparse, complex and quantised tensors. A root that is no dictionary has the empty name.
    pub(super) unsupported: Vec<String>,
}

/// A storage that the pickle refers to.
pub(super) struct StorageId<'a> {
    pub(super) key: &'a str,
    /// None for a type that is not supported.
    pub(super) element: Option<Element>,
}

/// Every tensor in the dicts, lists and modules below the root, by the keys that lead to it.
pub(super) fn tensors(pickle: &Pickle) -> Result<Found> {
    let is_dict = match pickle.objects[pickle.root] {
        Object::Dict(_) => true,
        Object::Call { function, .. } => !pickle.global(function).is_some_and(is_rebuild),
        _ => false,
    };
    if !is_dict {
        return Ok(Found { unsupported: vec![String::new()], ..Found::default() });
    }
    tensors_under_any_root(pickle)
}

/// The same, whatever the root is. If that is a tensor, its name is empty.
pub(super) fn tensors_under_any_root(pickle: &Pickle) -> Result<Found> {
    let mut walk = Walk {
        pickle,
        found: Found::default(),
        name: String::new(),
        within: Vec::new(),
        work: 0,
        holder: 0,
        is_in_module: false,
    };
    walk.visit(pickle.root)?;
    Ok(walk.found)
}

/// Reads a persistent id: `("storage", class, key, device, length)`, and in old files a view after them.
pub(super) fn storage_id(pickle: &Pickle, id: Id) -> Option<StorageId<'_>> {
    let Object::Persistent(fields) = pickle.objects[id] else { return None };
    let &[_, class, key, _, _, ref view @ ..] = pickle.list(fields)? else { return None };
    if view.iter().any(|&view| pickle.list(view).is_some()) {
        return None;
    }
    Some(StorageId { key: pickle.text(key)?, element: element(pickle.global(class)?) })
}

struct Walk<'a> {
    pickle: &'a Pickle,
    found: Found,
    /// The keys so far, each followed by a dot.
    name: String,
    /// The objects on the way to this one.
    within: Vec<Id>,
    work: usize,
    holder: usize,
    is_in_module: bool,
}

impl Walk<'_> {
    fn visit(&mut self, id: Id) -> Result<()> {
        self.work += 1 + self.within.len();
        if self.work > MAX_WORK || self.within.len() > MAX_DEPTH {
            return Err(Error::other("its containers are too many, or nested too deeply"));
        }
        if self.within.contains(&id) {
            return Ok(());
        }
        self.within.push(id);
        let pickle = self.pickle;
        match &pickle.objects[id] {
            Object::List(items) => {
                for (index, &item) in items.iter().enumerate() {
                    self.visit_under(&index.to_string(), item)?;
                }
            }
            Object::Dict(_) => self.visit_items(id)?,
            Object::Call { function, arguments, state, .. } => {
                self.visit_call(
                    pickle.global(*function).unwrap_or(""),
                    pickle.list(*arguments).unwrap_or(&[]),
                )?;
                self.visit_items(id)?;
                // A module, such as the `ParameterDict` of a textual inversion, is read as its state dict.
                for part in ["_parameters", "_buffers", "_modules"] {
                    let Some(state) = *state else { break };
                    self.work += pickle.items(state).len();
                    if let Some(members) = pickle.item(state, part) {
                        self.visit_members(members)?;
                    }
                }
            }
            _ => {}
        }
        self.within.pop();
        Ok(())
    }

    fn visit_members(&mut self, members: Id) -> Result<()> {
        let was_in_module = std::mem::replace(&mut self.is_in_module, true);
        if !was_in_module {
            self.holder = self.name.len();
        }
        self.visit(members)?;
        self.is_in_module = was_in_module;
        Ok(())
    }

    fn visit_items(&mut self, id: Id) -> Result<()> {
        for (index, &[key, value]) in self.pickle.items(id).iter().enumerate() {
            self.visit_item(index, key, value)?;
        }
        Ok(())
    }

    fn visit_item(&mut self, index: usize, key: Id, value: Id) -> Result<()> {
        match &self.pickle.objects[key] {
            Object::Text(key) | Object::Global(key) => self.visit_under(key, value),
            Object::Int(key) => self.visit_under(&key.to_string(), value),
            _ => self.visit_under(&format!("#{index}"), value),
        }
    }

    fn visit_under(&mut self, key: &str, id: Id) -> Result<()> {
        let length = self.name.len();
        if !self.is_in_module {
            self.holder = length;
        }
        self.work += key.len();
        self.name.extend([key, "."]);
        self.visit(id)?;
        self.name.truncate(length);
        Ok(())
    }

    fn visit_call(&mut self, function: &str, arguments: &[Id]) -> Result<()> {
        let pickle = self.pickle;
        match (function, arguments) {
            (
                "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state",
                [data, ..],
            ) => self.visit(*data),
            // A subclass of Tensor wraps the call that makes the plain one.
            ("torch._tensor._rebuild_from_type_v2", [function, _, arguments, _]) => {
                self.add(pickle.global(*function).unwrap_or(""), pickle.list(*arguments).unwrap_or(&[]))
            }
            // Python 2 passes the items to the constructor.
            ("collections.OrderedDict", [pairs]) => {
                for (index, &pair) in pickle.list(*pairs).unwrap_or(&[]).iter().enumerate() {
                    let Some(&[key, value]) = pickle.list(pair) else { break };
                    self.visit_item(index, key, value)?;
                }
                Ok(())
            }
            _ if is_rebuild(function) => self.add(function, arguments),
            _ => Ok(()),
        }
    }

    fn add(&mut self, function: &str, arguments: &[Id]) -> Result<()> {
        let name = self.name.strip_suffix('.').unwrap_or("");
        let Some(tensor) = describe(self.pickle, function, arguments) else {
            self.work += WORK_FOR_A_TENSOR + name.len();
            self.found.unsupported.push(name.to_owned());
            return Ok(());
        };
        self.work += WORK_FOR_A_TENSOR + name.len() + tensor.key.len() + 16 * tensor.view.shape.len();
        if self
            .found
            .tensors
            .insert(name.to_owned(), Described { holder: self.holder.min(name.len()), ..tensor })
            .is_some()
        {
            return Err(Error::other(format!("it has `{name}` twice")));
        }
        Ok(())
    }
}

/// Whether a function makes some kind of tensor.
fn is_rebuild(function: &str) -> bool {
    function.starts_with("torch._utils._rebuild_") || function.starts_with("torch._tensor._rebuild_")
}

fn describe(pickle: &Pickle, function: &str, arguments: &[Id]) -> Option<Described> {
    let &[storage, offset, shape, strides, ref rest @ ..] = arguments else { return None };
    let storage = storage_id(pickle, storage)?;
    let (element, flags) = match function {
        "torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2" => (storage.element?, rest.get(2)),
        "torch._utils._rebuild_tensor_v3" => (element(pickle.global(*rest.get(2)?)?)?, rest.get(3)),
        _ => return None,
    };
    // A lazily negated view stores other values than it has.
    if flags.is_some_and(|&flags| !pickle.items(flags).is_empty()) {
        return None;
    }
    let sizes = |id| -> Option<Vec<usize>> {
        let items = pickle.list(id).filter(|items| items.len() <= MAX_RANK)?;
        items.iter().map(|&item| pickle.size(item)).collect()
    };
    let (shape, strides) = (sizes(shape)?, sizes(strides)?);
    if shape.len() != strides.len() {
        return None;
    }
    let (mut is_row_major, mut step) = (true, 1_usize);
    for (&size, &stride) in shape.iter().zip(&strides).rev() {
        is_row_major &= size == 1 || stride == step;
        step = step.checked_mul(size)?;
    }
    let strides = if is_row_major { None } else { Some(strides) };
    Some(Described {
        key: storage.key.to_owned(),
        view: View { element, shape, offset: pickle.size(offset)?, strides },
        holder: 0,
    })
}

/// The type that a storage class or a dtype stands for.
fn element(global: &str) -> Option<Element> {
    Some(match global.strip_prefix("torch.")?.rsplit('.').next()? {
        "DoubleStorage" | "float64" => Element::F64,
        "FloatStorage" | "float32" => Element::F32,
        "HalfStorage" | "float16" => Element::F16,
        "BFloat16Storage" | "bfloat16" => Element::BF16,
        "float8_e4m3fn" => Element::F8E4M3,
        "float8_e5m2" => Element::F8E5M2,
        "float8_e4m3fnuz" => Element::F8E4M3Fnuz,
        "float8_e5m2fnuz" => Element::F8E5M2Fnuz,
        "float8_e8m0fnu" => Element::F8E8M0,
        "LongStorage" | "int64" => Element::I64,
        "IntStorage" | "int32" => Element::I32,
        "ShortStorage" | "int16" => Element::I16,
        "CharStorage" | "int8" => Element::I8,
        "uint64" => Element::U64,
        "uint32" => Element::U32,
        "uint16" => Element::U16,
        "ByteStorage" | "UntypedStorage" | "uint8" => Element::U8,
        "BoolStorage" | "bool" => Element::Bool,
        _ => return None,
    })
}
