//! Reading files of tensors.

use std::io::Write;
use std::path::{Path, PathBuf};

use gradzoo_common::files::{Element, LoneArray, StoredFile, StoredTensor, write_state_dict};
use tempfile::TempDir;

const TWO_FLOATS: &str = r#"{"__metadata__":{"k":"v"},"w":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}}"#;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/pickles").join(name)
}

fn safetensors(header: &str, values: &[f32]) -> Vec<u8> {
    let mut bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
    bytes.extend(values.iter().flat_map(|value| value.to_le_bytes()));
    bytes
}

fn write(folder: &TempDir, name: &str, bytes: &[u8]) -> PathBuf {
    std::fs::write(folder.path().join(name), bytes).unwrap();
    folder.path().join(name)
}

fn refusal(name: &str, bytes: &[u8]) -> String {
    StoredFile::open(&write(&TempDir::new().unwrap(), name, bytes)).unwrap_err().to_string()
}

fn values(tensor: &StoredTensor) -> Vec<f32> {
    tensor.floats(0..tensor.shape().iter().product()).unwrap()
}

fn deflated(entries: impl IntoIterator<Item = (String, Vec<u8>)>) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    for (name, bytes) in entries {
        let options = zip::write::SimpleFileOptions::default();
        archive.start_file(name, options.compression_method(zip::CompressionMethod::Deflated)).unwrap();
        archive.write_all(&bytes).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

#[test]
fn safetensors_are_read_in_pieces() {
    let folder = TempDir::new().unwrap();
    let file = StoredFile::open(&write(&folder, "a", &safetensors(TWO_FLOATS, &[1.0, 2.0]))).unwrap();
    assert_eq!(file.metadata["k"], "v");
    assert_eq!(file.tensors["w"].floats(1..2).unwrap(), [2.0]);
    assert!(file.tensors["w"].floats(1..3).is_err());
}

#[test]
fn a_broken_safetensors_file_is_named_for_what_it_is() {
    let whole = safetensors(TWO_FLOATS, &[1.0, 2.0]);
    let deep = TWO_FLOATS.replace("[2]", &format!("[{}2]", "1,".repeat(100_000)));
    for (bytes, found) in [
        (&b""[..], "an empty file"),
        (b"version https://git-lfs", "a Git LFS pointer"),
        (b"<html>Not found</html>", "another format"),
        (b"\xff\xff\xff\xff\0\0\0\0{}", "a header of more than"),
        (&whole[..4], "4 bytes of at least 10"),
        (&whole[..20], "a truncated one"),
        (&whole[..whole.len() - 1], "a truncated one"),
        (&safetensors(TWO_FLOATS, &[1.0; 3]), "cannot be read"),
        (&safetensors(&TWO_FLOATS.replace("[2]", "[3]"), &[1.0; 2]), "cannot be read"),
        (&safetensors(&deep, &[1.0; 2]), "more than 64 dimensions"),
    ] {
        let message = refusal("a.safetensors", bytes);
        assert!(message.contains(found), "{message}");
    }
}

#[test]
fn a_file_that_changes_or_is_replaced_gives_an_error() {
    let folder = TempDir::new().unwrap();
    let path = write(&folder, "a", &safetensors(TWO_FLOATS, &[1.0, 2.0]));
    let file = StoredFile::open(&path).unwrap();
    std::fs::rename(write(&folder, "b", &safetensors(TWO_FLOATS, &[3.0, 4.0])), &path).unwrap();
    assert!(file.tensors["w"].floats(0..2).unwrap_err().to_string().contains("it changed"));

    let file = StoredFile::open(&path).unwrap();
    // A file system's clock may tick only every few milliseconds.
    std::thread::sleep(std::time::Duration::from_millis(30));
    write(&folder, "a", &safetensors(TWO_FLOATS, &[5.0, 6.0]));
    assert!(file.tensors["w"].floats(0..2).unwrap_err().to_string().contains("it changed"));
}

#[cfg(target_os = "linux")]
#[test]
fn no_file_is_held_open() {
    let open = |_| StoredFile::open(&fixture("lightning.ckpt")).unwrap();
    let files = Vec::from_iter((0..200).map(open));
    assert!(std::fs::read_dir("/proc/self/fd").unwrap().count() < files.len());
}

#[test]
fn shards_must_hold_what_their_index_lists() {
    let folder = TempDir::new().unwrap();
    write(&folder, "a.safetensors", &safetensors(TWO_FLOATS, &[1.0, 2.0]));
    let open = |map: &str| {
        StoredFile::open(&write(&folder, "i.json", format!(r#"{{"weight_map":{map}}}"#).as_bytes()))
    };
    assert_eq!(values(&open(r#"{"w":"a.safetensors"}"#).unwrap().tensors["w"]), [1.0, 2.0]);
    assert!(open(r#"{"v":"a.safetensors"}"#).unwrap_err().to_string().contains("as the index says"));
    assert!(open(r#"{"w":"../a.safetensors"}"#).unwrap_err().to_string().contains("own folder"));
}

#[test]
fn a_lightning_checkpoint_is_read_in_every_container() {
    let mut archive = zip::ZipArchive::new(std::fs::File::open(fixture("lightning.ckpt")).unwrap()).unwrap();
    let entries = (0..archive.len()).map(|index| {
        let (mut entry, mut bytes) = (archive.by_index(index).unwrap(), Vec::new());
        std::io::copy(&mut entry, &mut bytes).unwrap();
        (String::from_utf8_lossy(entry.name_raw()).into_owned(), bytes)
    });
    let folder = TempDir::new().unwrap();
    let compressed = write(&folder, "a.ckpt", &deflated(entries));
    for path in [fixture("lightning.ckpt"), fixture("legacy.ckpt"), fixture("protocol5.ckpt"), compressed] {
        let StoredFile { tensors, metadata, .. } = StoredFile::open(&path).unwrap();
        assert_eq!(metadata["name"], "zq");
        assert_eq!(tensors.len(), 9, "{tensors:?}");
        assert_eq!(values(&tensors["state_dict.half"]), [0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
        assert_eq!(tensors["state_dict.transposed"].floats(1..4).unwrap(), [3.0, 1.0, 4.0]);
        assert_eq!(tensors["state_dict.transposed"].floats(4..6).unwrap(), [2.0, 5.0]);
        assert_eq!(values(&tensors["state_dict.row"]), [3.0, 4.0, 5.0]);
        assert_eq!(values(&tensors["state_dict.repeated"]), [1.0; 3]);
        assert_eq!(values(&tensors["string_to_param.*"]), [1.0; 2]);
        assert_eq!(values(&tensors["callbacks.argparse.Namespace.best"]), [0.5]);
        assert_eq!(tensors["state_dict.steps"].element(), Element::I64);
        assert_eq!(tensors["state_dict.steps"].bytes(0..1).unwrap(), 7_i64.to_le_bytes());
        assert!(tensors["state_dict.steps"].floats(0..1).is_err());
    }
}

#[test]
fn every_8_bit_float_has_the_value_that_pytorch_gives_it() {
    let tensors = StoredFile::open(&fixture("float8.pt")).unwrap().tensors;
    for name in ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu"] {
        assert_eq!(tensors[name].element().size(), 1);
        let expected = values(&tensors[&format!("{name}.wide")]);
        assert_eq!(format!("{:?}", values(&tensors[name])), format!("{expected:?}"));
    }
}

#[test]
fn a_tensor_that_cannot_be_read_is_not_left_out() {
    let message = StoredFile::open(&fixture("sparse.pt")).unwrap_err().to_string();
    assert!(message.contains("`w` is not a dense tensor"), "{message}");
}

#[test]
fn a_pickle_that_unfolds_without_end_is_refused() {
    let doubling = [&b"\x80\x02}K\x01]q\x00"[..], &b"h\x00\x86q\x00".repeat(80), b"s."].concat();
    let nested = [&b"\x80\x02}K\x01]"[..], &[0x85; 100_000], b"s."].concat();
    for pickle in [doubling, nested] {
        assert!(refusal("a.pt", &deflated([("a/data.pkl".to_owned(), pickle)])).contains("too many"));
    }
}

#[test]
fn no_corrupt_byte_makes_it_panic() {
    let folder = TempDir::new().unwrap();
    for name in ["legacy.ckpt", "lightning.ckpt"] {
        let whole = std::fs::read(fixture(name)).unwrap();
        assert!(refusal("a.pt", &whole[..whole.len() - 1]).contains("cannot be read"));
        for place in (0..whole.len()).step_by(7) {
            let mut bytes = whole.clone();
            bytes[place] ^= 1 << (place % 8);
            let Ok(file) = StoredFile::open(&write(&folder, "a.pt", &bytes)) else { continue };
            for tensor in file.tensors.values() {
                _ = tensor.bytes(0..tensor.shape().iter().product());
            }
        }
    }
}

#[test]
fn a_lone_tensor_or_numpy_array_is_read_and_none_is_none() {
    let read = |name| {
        let array = LoneArray::open(&fixture(name)).unwrap()?;
        Some((array.shape().to_vec(), array.floats(0..array.shape().iter().product()).unwrap()))
    };
    assert_eq!(read("bare.pt"), Some((vec![3, 2], vec![0.0, 3.0, 1.0, 4.0, 2.0, 5.0])));
    let ramp = Some((vec![9], (-4..=4).map(|quarters| quarters as f32 / 4.0).collect()));
    assert_eq!([read("numpy.pt"), read("numpy4.pt"), read("none.pt")], [ramp.clone(), ramp, None]);
    let several = LoneArray::open(&fixture("float8.pt")).unwrap_err().to_string();
    assert!(several.ends_with("expected one tensor or NumPy array of floats, found 10 tensors"), "{several}");
}

#[test]
fn a_state_dict_of_ours_is_read_back_and_always_has_the_same_bytes() {
    let folder = TempDir::new().unwrap();
    let shapes = [("a.é".to_owned(), vec![2, 3]), ("b".to_owned(), vec![1])];
    let contents = [vec![1.0, 2.0, 3.0, 4.0, 5.0, 6.0], vec![-7.0]];
    let paths = ["1.pth", "2.pth"].map(|name| folder.path().join(name));
    paths.iter().for_each(|path| write_state_dict(path, &shapes, |index| contents[index].clone()).unwrap());
    let file = StoredFile::open(&paths[0]).unwrap();
    let found =
        file.tensors.iter().map(|(name, tensor)| ((name.clone(), tensor.shape().to_vec()), values(tensor)));
    assert_eq!(Vec::from_iter(found), Vec::from_iter(shapes.into_iter().zip(contents)));
    assert_eq!(std::fs::read(&paths[0]).unwrap(), std::fs::read(&paths[1]).unwrap());
}
