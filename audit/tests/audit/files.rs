//! Making, changing and writing tensors.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gradzoo_audit::{Audit, State, compare, inspect};
use gradzoo_common::files::{Element, StoredFile};
use half::{bf16, f16};
use serde_json::json;
use tempfile::TempDir;

pub(crate) const NONE: &[&str] = &[];

#[derive(Clone)]
struct Tensor {
    element: Element,
    shape: Vec<usize>,
    values: Vec<f32>,
}

#[derive(Clone, Default)]
pub(crate) struct Tensors {
    all: BTreeMap<String, Tensor>,
    metadata: BTreeMap<String, String>,
}

/// Nearly normal numbers, the same for each `seed`.
fn noise(seed: &str) -> impl FnMut() -> f32 + use<> {
    let mut state = seed.bytes().fold(7_u64, |state, byte| state.wrapping_mul(131).wrapping_add(byte.into()));
    move || {
        let mut uniform = || {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (state >> 40) as f32 / (1 << 24) as f32
        };
        (0..12).map(|_| uniform() - 0.5).sum()
    }
}

pub(crate) fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures").join(name)
}

/// Two layers, with a norm whose gains are all 1 and a bias of few elements.
pub(crate) fn model() -> Tensors {
    let layer = |all: Tensors, name: &str| {
        let norm = format!("{name}.norm.weight");
        let all =
            all.with(&format!("{name}.weight"), &[40, 30], 0.05).with(&format!("{name}.bias"), &[3], 0.05);
        all.with(&norm, &[40], 0.0).changed(&norm, |_| 1.0)
    };
    ["down", "up"].into_iter().fold(Tensors::default(), layer)
}

pub(crate) fn audit(before: &Tensors, after: &Tensors, patterns: &[&str]) -> Audit {
    let folder = TempDir::new().unwrap();
    compare(&before.write(&folder, "a"), &after.write(&folder, "b"), patterns).unwrap()
}

/// Checks that exactly the tensors whose name has `part` fail, in this `state`, and that there are some.
#[track_caller]
pub(crate) fn assert_blames(audit: &Audit, state: State, part: &str) {
    let blamed = audit.tensors_with(state);
    assert!(
        !audit.passed() && !blamed.is_empty() && blamed.iter().all(|name| name.contains(part)),
        "{audit}"
    );
    assert_eq!(audit.to_string().matches("FAIL").count(), 2, "{audit}");
}

#[track_caller]
pub(crate) fn assert_passes(audit: &Audit) {
    assert!(audit.passed(), "{audit}");
}

impl Tensors {
    pub(crate) fn read(path: &Path) -> Self {
        let (file, mut all) = (StoredFile::open(path).unwrap(), BTreeMap::new());
        for (name, own) in file.tensors.into_iter().filter(|(_, own)| own.element().is_float()) {
            let values = own.floats(0..own.shape().iter().product()).unwrap();
            all.insert(name, Tensor { element: Element::F32, shape: own.shape().to_vec(), values });
        }
        Self { all, metadata: file.metadata }
    }

    /// Adds random values of this `size`.
    pub(crate) fn with(self, name: &str, shape: &[usize], size: f32) -> Self {
        let mut next = noise(name);
        self.with_values(name, shape, (0..shape.iter().product()).map(|_: usize| size * next()).collect())
    }

    pub(crate) fn with_values(mut self, name: &str, shape: &[usize], values: Vec<f32>) -> Self {
        self.all.insert(name.to_owned(), Tensor { element: Element::F32, shape: shape.to_vec(), values });
        self
    }

    pub(crate) fn noting(mut self, key: &str, value: &str) -> Self {
        self.metadata.insert(key.to_owned(), value.to_owned());
        self
    }

    pub(crate) fn values(&self, name: &str) -> Vec<f32> {
        self.all[name].values.clone()
    }

    /// The name, the shape and the values of each tensor.
    pub(crate) fn entries(&self) -> impl Iterator<Item = (&str, &[usize], &[f32])> {
        self.all.iter().map(|(name, own)| (name.as_str(), own.shape.as_slice(), own.values.as_slice()))
    }

    pub(crate) fn under(self, prefix: &str) -> Self {
        self.renamed(|name| format!("{prefix}.{name}"))
    }

    pub(crate) fn and(mut self, others: Self) -> Self {
        self.all.extend(others.all);
        self
    }

    pub(crate) fn without(mut self, part: &str) -> Self {
        self.all.retain(|name, _| !name.contains(part));
        self
    }

    pub(crate) fn renamed(self, name: impl Fn(&str) -> String) -> Self {
        Self { all: self.all.into_iter().map(|(old, tensor)| (name(&old), tensor)).collect(), ..self }
    }

    /// Applies `change` to each value of the tensors whose name has `part`.
    pub(crate) fn changed(mut self, part: &str, mut change: impl FnMut(f32) -> f32) -> Self {
        for (_, tensor) in self.all.iter_mut().filter(|(name, _)| name.contains(part)) {
            for value in &mut tensor.values {
                *value = round(change(*value), tensor.element);
            }
        }
        self
    }

    pub(crate) fn zeroed(self, part: &str) -> Self {
        self.changed(part, |_| 0.0)
    }

    /// One step of Adam, which is equally long for all elements.
    pub(crate) fn trained(self, part: &str, step: f32) -> Self {
        let mut next = noise("steps");
        self.changed(part, |value| value + step.copysign(next()))
    }

    pub(crate) fn decayed(self, part: &str, share: f32, steps: usize) -> Self {
        self.changed(part, |value| (0..steps).fold(value, |value, _| value * (1.0 - share)))
    }

    pub(crate) fn cast(mut self, element: Element) -> Self {
        for tensor in self.all.values_mut() {
            tensor.element = element;
        }
        self.changed("", |value| value)
    }

    pub(crate) fn write(&self, folder: &TempDir, name: &str) -> PathBuf {
        let (mut header, mut data) = (json!({"__metadata__": self.metadata}), Vec::new());
        for (name, Tensor { element, shape, values }) in &self.all {
            let start = data.len();
            for &value in values {
                match element {
                    Element::F16 => data.extend(f16::from_f32(value).to_le_bytes()),
                    Element::BF16 => data.extend(bf16::from_f32(value).to_le_bytes()),
                    Element::F8E5M2 => data.push(f16::from_f32(value).to_le_bytes()[1]),
                    Element::I64 => data.extend((value as i64).to_le_bytes()),
                    _ => data.extend(value.to_le_bytes()),
                }
            }
            let dtype = element.to_string().replace("F8", "F8_");
            header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [start, data.len()]});
        }
        let (header, path) = (header.to_string(), folder.path().join(name));
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat())
            .unwrap();
        path
    }

    pub(crate) fn with_integer(mut self, name: &str, value: f32) -> Self {
        self.all.insert(
            name.to_owned(),
            Tensor { element: Element::I64, shape: Vec::new(), values: vec![value] },
        );
        self
    }

    pub(crate) fn inspect(&self) -> Audit {
        inspect(&self.write(&TempDir::new().unwrap(), "a.safetensors")).unwrap()
    }

    /// Adds a sound LoRA of rank 2 on each of these layers, under PEFT's names or kohya's.
    pub(crate) fn with_loras(mut self, layers: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        for layer in layers {
            let layer = layer.as_ref();
            let [down, up] =
                if layer.starts_with("lora_") { ["lora_down", "lora_up"] } else { ["lora_A", "lora_B"] };
            self = self.with(&format!("{layer}.{down}.weight"), &[2, 30], 0.2);
            self = self.with(&format!("{layer}.{up}.weight"), &[40, 2], 0.01);
            if layer.starts_with("lora_") {
                self = self.with_values(&format!("{layer}.alpha"), &[], vec![2.0]);
            }
        }
        self
    }
}

fn round(value: f32, element: Element) -> f32 {
    match element {
        Element::F16 => f16::from_f32(value).to_f32(),
        Element::BF16 => bf16::from_f32(value).to_f32(),
        Element::F8E5M2 => {
            let step = 2_f32.powf(value.abs().log2().floor().max(-14.0) - 2.0);
            (value / step).round_ties_even() * step
        }
        _ => value,
    }
}
