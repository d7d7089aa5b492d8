//! Writing what `torch.save` does, in its older container, which needs no archive.

use std::path::PathBuf;

use tempfile::TempDir;

use crate::files::Tensors;

const MAGIC: &[u8] = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.\x80\x02M\xe9\x03.";

pub(crate) enum Item {
    Dict(Vec<(String, Item)>),
    Tensor(Vec<usize>, Vec<f32>),
    Sparse,
}

pub(crate) fn dict<const N: usize>(items: [(&str, Item); N]) -> Item {
    Item::Dict(items.into_iter().map(|(key, item)| (key.to_owned(), item)).collect())
}

pub(crate) fn vector(values: &[f32]) -> Item {
    Item::Tensor(vec![values.len()], values.to_vec())
}

pub(crate) fn scalar(value: f32) -> Item {
    Item::Tensor(Vec::new(), vec![value])
}

pub(crate) fn state_dict(tensors: &Tensors) -> Item {
    let item = |(name, shape, values): (&str, &[usize], &[f32])| {
        (name.to_owned(), Item::Tensor(shape.to_vec(), values.to_vec()))
    };
    Item::Dict(tensors.entries().map(item).collect())
}

fn text(text: &str) -> Vec<u8> {
    [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat()
}

fn number(number: usize) -> Vec<u8> {
    [b"J", &(number as u32).to_le_bytes()[..]].concat()
}

impl Item {
    pub(crate) fn write(&self, folder: &TempDir, name: &str) -> PathBuf {
        let (mut pickle, mut storages) = (b"\x80\x02".to_vec(), Vec::new());
        self.pickle(&mut pickle, &mut storages);
        let system = [&b"\x80\x02}"[..], &text("little_endian"), b"\x88s."].concat();
        let keys: Vec<_> = (0..storages.len()).flat_map(|key| text(&key.to_string())).collect();
        let mut bytes = [MAGIC, &system, &pickle, b".\x80\x02(", &keys, b"l."].concat();
        for values in storages {
            bytes.extend((values.len() as u64).to_le_bytes());
            bytes.extend(values.iter().flat_map(|value| value.to_le_bytes()));
        }
        let path = folder.path().join(name);
        std::fs::write(&path, bytes).unwrap();
        path
    }

    fn pickle<'a>(&'a self, bytes: &mut Vec<u8>, storages: &mut Vec<&'a [f32]>) {
        match self {
            Self::Dict(items) => {
                bytes.push(b'(');
                for (key, item) in items {
                    bytes.extend(text(key));
                    item.pickle(bytes, storages);
                }
                bytes.push(b'd');
            }
            Self::Tensor(shape, values) => {
                let (key, count) = (text(&storages.len().to_string()), number(values.len()));
                let class = b"ctorch\nFloatStorage\n";
                let storage =
                    [&b"("[..], &text("storage"), class, &key, &text("cpu"), &count, b"tQ"].concat();
                let sizes: Vec<_> = shape.iter().flat_map(|&size| number(size)).collect();
                let strides: Vec<_> =
                    (1..=shape.len()).flat_map(|next| number(shape[next..].iter().product())).collect();
                bytes.extend(b"ctorch._utils\n_rebuild_tensor_v2\n(");
                bytes.extend([&storage[..], &number(0), b"(", &sizes, b"t(", &strides, b"ttR"].concat());
                storages.push(values);
            }
            Self::Sparse => bytes.extend(b"ctorch._utils\n_rebuild_sparse_tensor\n)R"),
        }
    }
}
