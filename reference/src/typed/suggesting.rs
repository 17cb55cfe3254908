//! A deserializer that only changes the type of another's errors.
//!
//! serde reports an unknown key through a method of the error type, which each format defines for
//! itself. [`Suggesting`] wraps a format and everything that passes through it, so that the method
//! is ours. The format still adds its line and column.

use std::fmt;

use serde::de::{
    self, DeserializeSeed, Deserializer, EnumAccess, MapAccess, SeqAccess, VariantAccess, Visitor,
};

use super::unknown;

/// Wraps the format's side: its deserializer, its sequences, maps and enums, and its error.
#[derive(Debug)]
pub(super) struct Suggesting<T>(pub T);

/// Wraps the target type's side: its visitors and seeds.
struct Target<T>(T);

impl<E: de::Error> de::Error for Suggesting<E> {
    fn unknown_field(name: &str, known: &'static [&'static str]) -> Self {
        Self::custom(unknown("key", name, known.iter().copied()))
    }

    fn unknown_variant(name: &str, known: &'static [&'static str]) -> Self {
        Self::custom(unknown("value", name, known.iter().copied()))
    }

    fn custom<T: fmt::Display>(message: T) -> Self {
        Self(E::custom(message))
    }

    // A format may have its own words for values, such as "null".
    fn invalid_type(found: de::Unexpected, expected: &dyn de::Expected) -> Self {
        Self(E::invalid_type(found, expected))
    }

    fn invalid_value(found: de::Unexpected, expected: &dyn de::Expected) -> Self {
        Self(E::invalid_value(found, expected))
    }
}

impl<E: fmt::Display> fmt::Display for Suggesting<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<E: std::error::Error> std::error::Error for Suggesting<E> {}

/// Passes on methods that end with a visitor.
macro_rules! pass_visitor {
    ($($method:ident($($argument:ident: $type:ty),*))*) => {$(
        fn $method<V: Visitor<'de>>(
            self,
            $($argument: $type,)*
            visitor: V,
        ) -> Result<V::Value, Self::Error> {
            self.0.$method($($argument,)* Target(visitor)).map_err(Suggesting)
        }
    )*};
}

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Suggesting<D> {
    type Error = Suggesting<D::Error>;

    pass_visitor! {
        deserialize_any() deserialize_bool() deserialize_char() deserialize_unit()
        deserialize_i8() deserialize_i16() deserialize_i32() deserialize_i64()
        deserialize_u8() deserialize_u16() deserialize_u32() deserialize_u64()
        deserialize_f32() deserialize_f64() deserialize_str() deserialize_string()
        deserialize_bytes() deserialize_byte_buf() deserialize_option() deserialize_seq()
        deserialize_map() deserialize_identifier() deserialize_ignored_any()
        deserialize_tuple(length: usize)
        deserialize_unit_struct(name: &'static str)
        deserialize_newtype_struct(name: &'static str)
        deserialize_tuple_struct(name: &'static str, length: usize)
        deserialize_struct(name: &'static str, fields: &'static [&'static str])
        deserialize_enum(name: &'static str, variants: &'static [&'static str])
    }
}

/// Passes on methods that take a single value, or none.
macro_rules! pass_value {
    ($($method:ident($($value:ident: $type:ty)?))*) => {$(
        fn $method<E: de::Error>(self $(, $value: $type)?) -> Result<Self::Value, E> {
            self.0.$method::<Suggesting<E>>($($value)?).map_err(|error| error.0)
        }
    )*};
}

/// Passes on methods that take a part of the format.
macro_rules! pass_part {
    ($($method:ident($kind:ident))*) => {$(
        fn $method<P: $kind<'de>>(self, part: P) -> Result<Self::Value, P::Error> {
            self.0.$method(Suggesting(part)).map_err(|error| error.0)
        }
    )*};
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Target<V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.expecting(f)
    }

    // serde routes the narrower numbers and the owned strings through these.
    pass_value! {
        visit_bool(x: bool) visit_i64(x: i64) visit_u64(x: u64) visit_f64(x: f64)
        visit_i128(x: i128) visit_u128(x: u128) visit_str(x: &str) visit_borrowed_str(x: &'de str)
        visit_bytes(x: &[u8]) visit_none() visit_unit()
    }

    pass_part! {
        visit_some(Deserializer) visit_newtype_struct(Deserializer)
        visit_seq(SeqAccess) visit_map(MapAccess) visit_enum(EnumAccess)
    }
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Target<S> {
    type Value = S::Value;

    pass_part! { deserialize(Deserializer) }
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for Suggesting<A> {
    type Error = Suggesting<A::Error>;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Self::Error> {
        self.0.next_element_seed(Target(seed)).map_err(Suggesting)
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Suggesting<A> {
    type Error = Suggesting<A::Error>;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Self::Error> {
        self.0.next_key_seed(Target(seed)).map_err(Suggesting)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<S::Value, Self::Error> {
        self.0.next_value_seed(Target(seed)).map_err(Suggesting)
    }
}

impl<'de, A: EnumAccess<'de>> EnumAccess<'de> for Suggesting<A> {
    type Error = Suggesting<A::Error>;
    type Variant = Suggesting<A::Variant>;

    fn variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> Result<(S::Value, Self::Variant), Self::Error> {
        let (name, variant) = self.0.variant_seed(Target(seed)).map_err(Suggesting)?;
        Ok((name, Suggesting(variant)))
    }
}

impl<'de, A: VariantAccess<'de>> VariantAccess<'de> for Suggesting<A> {
    type Error = Suggesting<A::Error>;

    fn unit_variant(self) -> Result<(), Self::Error> {
        self.0.unit_variant().map_err(Suggesting)
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> Result<S::Value, Self::Error> {
        self.0.newtype_variant_seed(Target(seed)).map_err(Suggesting)
    }

    pass_visitor! { tuple_variant(length: usize) struct_variant(fields: &'static [&'static str]) }
}
