//! A NumPy array of floats in a pickle, which is what `torch.save` makes of one.

use super::element::Element;
use super::pickle::{Id, Object, Pickle};

/// The shape and the values of the array at the root, if that is one of floats in row-major order.
pub(super) fn floats(pickle: &Pickle) -> Option<(Vec<usize>, Vec<f32>)> {
    let Object::Call { function, state: Some(state), .. } = pickle.objects[pickle.root] else { return None };
    if !pickle.global(function)?.ends_with("core.multiarray._reconstruct") {
        return None;
    }
    let &[_version, shape, dtype, is_column_major, data] = pickle.list(state)? else { return None };
    let shape: Vec<_> = pickle.list(shape)?.iter().map(|&size| pickle.size(size)).collect::<Option<_>>()?;
    let count = shape.iter().try_fold(1, |count: usize, &size| count.checked_mul(size))?;
    let (element, bytes) = (element(pickle, dtype)?, bytes(pickle, data)?);
    let is_row_major = matches!(pickle.objects[is_column_major], Object::Bool(false));
    if !is_row_major || count.checked_mul(element.size())? != bytes.len() {
        return None;
    }
    let mut values = vec![0.0; count];
    element.widen(&bytes, &mut values);
    Some((shape, values))
}

fn element(pickle: &Pickle, dtype: Id) -> Option<Element> {
    let Object::Call { arguments, state: Some(state), .. } = pickle.objects[dtype] else { return None };
    let (code, byte_order) = (pickle.list(arguments)?.first()?, pickle.list(state)?.get(1)?);
    match (pickle.text(*byte_order)?, pickle.text(*code)?) {
        ("<", "f2") => Some(Element::F16),
        ("<", "f4") => Some(Element::F32),
        ("<", "f8") => Some(Element::F64),
        _ => None,
    }
}

/// Protocol 2 has no bytes, and spells them as a call that encodes a text in Latin-1.
fn bytes(pickle: &Pickle, data: Id) -> Option<Vec<u8>> {
    match &pickle.objects[data] {
        Object::Bytes(bytes) => Some(bytes.clone()),
        Object::Call { function, arguments, .. } if pickle.global(*function)? == "_codecs.encode" => {
            let text = pickle.text(*pickle.list(*arguments)?.first()?)?;
            text.chars().map(|letter| u8::try_from(letter).ok()).collect()
        }
        _ => None,
    }
}
