//! Streams the rows of a Parquet file. Only the columns that are used are read.

use std::borrow::Cow;
use std::fs::File;
use std::path::Path;

use parquet::basic::ConvertedType;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::schema::types::Type;

use super::{Columns, Role, Row, Visit};
use crate::{Error, Rules};

/// The column in each [`Role`].
#[derive(Clone, Debug)]
pub(super) struct Names([Option<String>; 8]);

struct Cells<'a>(&'a Names, parquet::record::Row);

impl Row for Cells<'_> {
    fn is_doubtful(&self) -> bool {
        false
    }

    fn get(&self, role: Role) -> Cow<'_, str> {
        let name = self.0.0[role as usize].as_ref();
        let cell = self
            .1
            .get_column_iter()
            .find(|(other, _)| Some(*other) == name);
        cell.map_or("".into(), |(_, field)| text(field))
    }
}

fn text(field: &Field) -> Cow<'_, str> {
    match field {
        Field::Null | Field::Group(_) | Field::MapInternal(_) => "".into(),
        Field::Str(text) => text.into(),
        Field::Bytes(bytes) => Rules::default().decode(bytes.data()),
        // Of several captions, the first is taken.
        Field::ListInternal(list) => list.elements().first().map_or("".into(), text),
        Field::Float(number) => number.to_string().into(),
        Field::Double(number) => number.to_string().into(),
        other => other.to_string().into(),
    }
}

fn open(path: &Path) -> Result<SerializedFileReader<File>, Error> {
    let file = File::open(path).map_err(Error::io(path))?;
    SerializedFileReader::new(file).map_err(|error| Error::file(path, error))
}

impl Names {
    pub fn find(path: &Path, columns: &Columns) -> Result<Self, Error> {
        let reader = open(path)?;
        let fields = reader.metadata().file_metadata().schema().get_fields();
        // A struct holds a video itself, not its name.
        let is_text = |field: &&Type| {
            field.is_primitive() || field.get_basic_info().converted_type() == ConvertedType::LIST
        };
        let fields = fields.iter().map(|field| &**field).filter(is_text);
        let names = Vec::from_iter(fields.map(|field| field.name().to_owned()));
        let roles = columns
            .assign(&names)
            .and_then(|it| it.ok_or_else(|| columns.not_found(&names)));
        let roles = roles.map_err(|problem| Error::file(path, problem))?;
        Ok(Self(roles.map(|at| Some(names[at?].clone()))))
    }

    pub fn for_each_row(&self, path: &Path, visit: &mut Visit) -> Result<(), Error> {
        let reader = open(path)?;
        let failed = |error| Error::file(path, error);
        let schema = reader.metadata().file_metadata().schema();
        let mut used = schema.get_fields().to_vec();
        used.retain(|field| self.0.iter().flatten().any(|name| name == field.name()));
        let used = Type::group_type_builder(schema.name())
            .with_fields(used)
            .build();
        let rows = reader
            .get_row_iter(Some(used.map_err(failed)?))
            .map_err(failed)?;
        rows.zip(1..)
            .try_for_each(|(row, line)| visit(line, Ok(&Cells(self, row.map_err(failed)?))))
    }
}
