//! The parts of dates and times, and arithmetic on them.

use super::call::{Call, length, list, lists};
use super::cast::{cast, micros};
use super::types::{list_of, timestamp, widest};
use super::zone::{self, DAY, HOUR, MINUTE, SECOND, Zone, add_months, date, days, midnight, out_of_range};
use super::{DATE, Gives, INT, Kernel, LONG, kernel};
use arrow::array::{Array, ArrayRef, AsArray, Int64Array};
use arrow::compute::DatePart;
use arrow::datatypes::{
    DataType, Date32Type, Decimal128Type, DurationMicrosecondType, Float64Type, Int32Type, Int64Type,
    IntervalMonthDayNano, IntervalMonthDayNanoType, TimeUnit, TimestampMicrosecondType as Micros,
};
use chrono::{Datelike, NaiveDate};
use dredge_common::{Error, Kind, Result, fail};
use std::sync::Arc;

pub fn kernels() -> Vec<Kernel> {
    parts().into_iter().chain(arithmetic()).collect()
}

fn parts() -> Vec<Kernel> {
    let small_part = || {
        Gives::By(|types| {
            Ok(if let DataType::Duration(_) | DataType::Interval(_) = types[0] {
                DataType::Int8
            } else {
                DataType::Int32
            })
        })
    };
    vec![
        kernel("year", "zone any", INT, |call| of_date(call, DatePart::Year, |date| date.year())),
        kernel("quarter", "zone any", INT, |call| of_date(call, DatePart::Quarter, |date| date.quarter() as i32)),
        kernel("month", "zone any", INT, |call| of_date(call, DatePart::Month, |date| date.month() as i32)),
        kernel("day", "zone any", INT, |call| of_date(call, DatePart::Day, |date| date.day() as i32)),
        kernel("dayofyear", "zone any", INT, |call| of_date(call, DatePart::DayOfYear, |date| date.ordinal() as i32)),
        kernel("weekofyear", "zone any", INT, |call| {
            of_date(call, DatePart::Week, |date| date.iso_week().week() as i32)
        }),
        kernel("yearofweek", "zone any", INT, |call| of_date(call, DatePart::YearISO, |date| date.iso_week().year())),
        kernel("weekday", "date", INT, |call| on_days::<Int32Type>(call, |day, _| Ok(Some(weekday(day))))),
        kernel("dayofweek", "date", INT, |call| on_days::<Int32Type>(call, |day, _| Ok(Some(weekday(day + 1) + 1)))),
        kernel("hour", "zone any", small_part(), |call| of_clock(call, DatePart::Hour, HOUR, 24)),
        kernel("minute", "zone any", small_part(), |call| of_clock(call, DatePart::Minute, MINUTE, 60)),
        kernel("second", "zone any", INT, |call| of_clock(call, DatePart::Second, SECOND, 60)),
        kernel("micros_of_minute", "zone any", INT, |call| of_clock(call, DatePart::Microsecond, 1, MINUTE)),
        kernel("unix_date", "date", INT, |call| on_days::<Int32Type>(call, |day, _| Ok(Some(day)))),
        // A time without a zone counts as one in UTC.
        kernel("time_micros", "zone time", LONG, |call| Ok(Arc::new(micros(&call.args[0])?))),
        kernel("unix_micros", "zone instant", LONG, |call| Ok(Arc::new(micros(&call.args[0])?))),
    ]
}

fn arithmetic() -> Vec<Kernel> {
    let duration = || Gives::Type(DataType::Duration(TimeUnit::Microsecond));
    let local = || Gives::Type(timestamp(None));
    vec![
        kernel("timestamp_micros", "zone int", Gives::Instant, |call| {
            let counts = call.int(0);
            call.each::<Micros>(|row| Ok(Some(counts.at(row))))
        }),
        kernel("date_add", "date int", DATE, |call| {
            let counts = call.int(1);
            on_days::<Date32Type>(call, |day, row| Ok(Some(day.saturating_add(counts.at(row)))))
        }),
        kernel("add_months", "date int", DATE, |call| {
            let counts = call.int(1);
            on_days::<Date32Type>(call, |day, row| add_months(day, counts.at(row)).map(Some))
        }),
        kernel("last_day", "date", DATE, |call| on_days::<Date32Type>(call, |day, _| last_day(day).map(Some))),
        kernel("next_day", "date text", DATE, next_day),
        kernel("trunc_date", "date text", DATE, |call| {
            let mut units = units(call, 1);
            on_days::<Date32Type>(call, |day, row| match units(row) {
                Some(unit @ (Unit::Months(_) | Unit::Week)) => unit.first_day(day).map(Some),
                _ => Ok(None),
            })
        }),
        kernel("date_trunc", "zone text instant", Gives::Instant, date_trunc),
        kernel("months_between", "zone instant instant flag", Gives::Type(DataType::Float64), months_between),
        kernel("add_units", "zone text int time", Gives::Like(2), add_units),
        kernel("count_units", "zone text instant instant", LONG, count_units),
        kernel("add_interval", "any any", Gives::Like(0), add_interval),
        kernel("time_between", "item item", duration(), |call| {
            let (ends, starts, zone) =
                (call.values::<Micros>(0), call.values::<Micros>(1), Zone::of(call.args[0].data_type())?);
            call.each::<DurationMicrosecondType>(|row| {
                zone.local(ends.at(row)).checked_sub(zone.local(starts.at(row))).ok_or_else(out_of_range).map(Some)
            })
        }),
        kernel("scale_time", "any double", duration(), |call| {
            let (intervals, factors) = (intervals(call, 0)?, call.values::<Float64Type>(1));
            call.each::<DurationMicrosecondType>(|row| match intervals(row)? {
                (0, micros) => scaled(micros, factors.at(row)).map(Some),
                _ => fail!(Request, "only a literal interval of months can be multiplied"),
            })
        }),
        kernel("scale_months", "any double", Gives::Like(0), |call| {
            let (intervals, factors) = (intervals(call, 0)?, call.values::<Float64Type>(1));
            call.each::<IntervalMonthDayNanoType>(|row| {
                let months = scaled(intervals(row)?.0, factors.at(row))?.try_into().map_err(|_| out_of_range())?;
                Ok(Some(IntervalMonthDayNano::new(months, 0, 0)))
            })
        }),
        kernel("make_timestamp_ntz", "int int int int int number", local(), make_timestamp),
        kernel("from_utc_timestamp", "zone instant text", Gives::Instant, |call| in_zones(call, Zone::local)),
        kernel("to_utc_timestamp", "zone instant text", Gives::Instant, |call| in_zones(call, Zone::instant)),
        kernel("local_in", "any text", local(), |call| in_zones(call, Zone::local)),
        kernel("instant_in", "zone any text", Gives::Instant, |call| in_zones(call, Zone::instant)),
        kernel("sequence", "item item any", Gives::By(sequence_type), sequence),
    ]
}

/// Monday is 0.
fn weekday(day: i64) -> i64 {
    (day + 3).rem_euclid(7)
}

fn last_day(day: i64) -> Result<i64> {
    Ok(add_months(Unit::Months(1).first_day(day)?, 1)? - 1)
}

fn on_days<T: arrow::datatypes::ArrowPrimitiveType<Native = i32>>(
    call: &Call,
    mut value: impl FnMut(i64, usize) -> Result<Option<i64>>,
) -> Result<ArrayRef> {
    let days = call.values::<Date32Type>(0);
    call.each::<T>(|row| value(days.at(row).into(), row)?.map(i32::try_from).transpose().map_err(|_| out_of_range()))
}

fn is_calendar(kind: &DataType) -> bool {
    kind.is_string() || matches!(kind, DataType::Null | DataType::Date32 | DataType::Timestamp(..))
}

fn other_part(array: &ArrayRef, part: DatePart) -> Result<ArrayRef> {
    if !array.data_type().is_temporal() {
        fail!(Request, "it takes a date or a time, not {}", super::spark_name(array.data_type()));
    }
    Ok(arrow::compute::date_part(array, part)?)
}

fn of_date(call: &Call, part: DatePart, value: impl Fn(NaiveDate) -> i32) -> Result<ArrayRef> {
    if !is_calendar(call.args[0].data_type()) {
        return other_part(&call.args[0], part);
    }
    let days = cast(&call.args[0], &DataType::Date32, false)?;
    let days = days.as_primitive::<Date32Type>();
    let (first, last) = (arrow::compute::min(days).unwrap_or(0), arrow::compute::max(days).unwrap_or(0));
    let calendar = date(first.into())?.iter_days().take(last.abs_diff(first) as usize + 1);
    if (last.abs_diff(first) as usize) < days.len() && date(last.into())? < NaiveDate::MAX {
        // There are fewer days than rows, so each is worked out once.
        let known: Vec<i32> = calendar.map(value).collect();
        let look_up = |day: i32| known.get(day.wrapping_sub(first) as usize).copied().unwrap_or(0);
        return Ok(Arc::new(days.unary::<_, Int32Type>(look_up)));
    }
    Ok(Arc::new(days.try_unary::<_, Int32Type, Error>(|day| Ok(value(date(day.into())?)))?))
}

fn of_clock(call: &Call, part: DatePart, unit: i64, count: i64) -> Result<ArrayRef> {
    let (array, kind) = (&call.args[0], call.args[0].data_type());
    let (times, zone) = match kind {
        DataType::Duration(_) | DataType::Interval(_) => {
            let lengths = micros(&cast(array, &DataType::Duration(TimeUnit::Microsecond), false)?)?;
            return Ok(Arc::new(lengths.unary::<_, Int32Type>(|time| (time / unit % count) as i32)));
        }
        DataType::Timestamp(..) => (micros(array)?, Zone::of(kind)?),
        _ if is_calendar(kind) => (micros(&cast(array, call.instant, false)?)?, call.zone),
        _ => return other_part(array, part),
    };
    Ok(Arc::new(times.unary::<_, Int32Type>(|time| zone.local(time).div_euclid(unit).rem_euclid(count) as i32)))
}

#[derive(Clone, Copy)]
enum Unit {
    Months(i64),
    Week,
    Micros(i64),
}

impl Unit {
    fn named(name: &str) -> Option<Self> {
        Some(match name.to_lowercase().as_str() {
            "year" | "yyyy" | "yy" => Self::Months(12),
            "quarter" => Self::Months(3),
            "month" | "mon" | "mm" => Self::Months(1),
            "week" => Self::Week,
            "day" | "dd" | "dayofyear" => Self::Micros(DAY),
            "hour" => Self::Micros(HOUR),
            "minute" => Self::Micros(MINUTE),
            "second" => Self::Micros(SECOND),
            "millisecond" => Self::Micros(1000),
            "microsecond" => Self::Micros(1),
            _ => return None,
        })
    }

    fn first_day(self, day: i64) -> Result<i64> {
        match self {
            Self::Months(count) => {
                let date = date(day)?;
                let month = date.month() - date.month0() % count as u32;
                NaiveDate::from_ymd_opt(date.year(), month, 1).map(days).ok_or_else(out_of_range)
            }
            Self::Week => Ok(day - weekday(day)),
            Self::Micros(_) => Ok(day),
        }
    }

    /// In months and microseconds.
    fn length(unit: Option<Self>) -> Result<(i64, i64)> {
        match unit {
            Some(Self::Months(count)) => Ok((count, 0)),
            Some(Self::Week) => Ok((0i64, 7 * DAY)),
            Some(Self::Micros(count)) => Ok((0i64, count)),
            None => fail!(Request, "the unit must be one from YEAR to MICROSECOND"),
        }
    }
}

/// Reads an argument's text again only where it changes.
pub fn remembering<'a, T: Clone + 'a>(
    call: &'a Call,
    position: usize,
    read: impl Fn(&str) -> T + 'a,
) -> impl FnMut(usize) -> T + 'a {
    let (texts, mut last) = (call.text(position), None::<(&str, T)>);
    move |row| match &last {
        Some((text, value)) if *text == texts.at(row) => value.clone(),
        _ => last.insert((texts.at(row), read(texts.at(row)))).1.clone(),
    }
}

fn units<'a>(call: &'a Call, position: usize) -> impl FnMut(usize) -> Option<Unit> + 'a {
    remembering(call, position, Unit::named)
}

fn next_day(call: &Call) -> Result<ArrayRef> {
    let mut wanted = remembering(call, 1, |name| {
        let is_it = |full: &&str| [&full[..2], &full[..3], full].iter().any(|form| form.eq_ignore_ascii_case(name));
        let found = super::time_pattern::DAYS.iter().position(is_it);
        found.ok_or_else(|| Error::new(Kind::Data, format!("'{name}' is not a day of the week")))
    });
    on_days::<Date32Type>(call, |day, row| Ok(Some(day + 1 + (wanted(row)? as i64 - weekday(day + 1)).rem_euclid(7))))
}

fn date_trunc(call: &Call) -> Result<ArrayRef> {
    let (mut units, times, zone) = (units(call, 0), call.values::<Micros>(1), call.zone);
    call.each::<Micros>(|row| match units(row) {
        Some(Unit::Micros(unit)) => zone.adjust(times.at(row), |local| Ok(local - local.rem_euclid(unit))).map(Some),
        Some(unit) => Ok(Some(zone.instant(midnight(unit.first_day(zone.local(times.at(row)).div_euclid(DAY))?)?))),
        None => Ok(None),
    })
}

fn month_number(date: NaiveDate) -> i64 {
    i64::from(date.year()) * 12 + i64::from(date.month0())
}

/// Every month counts 31 days, and two last days of months are whole months apart.
fn months_between(call: &Call) -> Result<ArrayRef> {
    let (ends, starts, rounds) = (call.values::<Micros>(0), call.values::<Micros>(1), call.flag(2));
    let parts = |time: i64| {
        let day = call.zone.local(time).div_euclid(DAY);
        Ok::<_, Error>((date(day)?, last_day(day)? == day, (time - call.zone.instant(day * DAY)) / SECOND))
    };
    call.each::<Float64Type>(|row| {
        let ((end, end_is_last, end_seconds), (start, start_is_last, start_seconds)) =
            (parts(ends.at(row))?, parts(starts.at(row))?);
        let (months, days) =
            ((month_number(end) - month_number(start)) as f64, i64::from(end.day()) - i64::from(start.day()));
        if days == 0 || (end_is_last && start_is_last) {
            return Ok(Some(months));
        }
        let exact = months + (days * 86_400 + end_seconds - start_seconds) as f64 / (31.0 * 86_400.0);
        Ok(Some(if rounds.at(row) { (exact * 1e8 + 0.5).floor() / 1e8 } else { exact }))
    })
}

fn add_units(call: &Call) -> Result<ArrayRef> {
    let (mut units, counts, times, zone) =
        (units(call, 0), call.int(1), call.values::<Micros>(2), Zone::of(call.gives)?);
    call.each::<Micros>(|row| {
        let (months, micros) = Unit::length(units(row))?;
        let all = |length: i64| length.checked_mul(counts.at(row)).ok_or_else(out_of_range);
        zone.add(times.at(row), all(months)?, all(micros)?).map(Some)
    })
}

/// The whole units between two readings of the wall clock.
fn count_units(call: &Call) -> Result<ArrayRef> {
    let (mut units, starts, ends) = (units(call, 0), call.values::<Micros>(1), call.values::<Micros>(2));
    call.each::<Int64Type>(|row| {
        let (start, end) = (call.zone.local(starts.at(row)), call.zone.local(ends.at(row)));
        let (months, micros) = Unit::length(units(row))?;
        if months == 0 {
            return Ok(Some(end.checked_sub(start).ok_or_else(out_of_range)? / micros));
        }
        let first = start.div_euclid(DAY);
        let last = first + end.saturating_sub(start) / DAY;
        let packed = |day| date(day).map(|date| month_number(date) * 32 + i64::from(date.day()));
        Ok(Some((packed(last)? - packed(first)?) / 32 / months))
    })
}

/// Gives each row's interval in months and microseconds.
type Intervals = Box<dyn Fn(usize) -> Result<(i64, i64)>>;

fn intervals(call: &Call, position: usize) -> Result<Intervals> {
    let array = call.full(position)?;
    match array.data_type() {
        DataType::Duration(_) => {
            let lengths = micros(&array)?;
            Ok(Box::new(move |row| Ok((0i64, lengths.value(row)))))
        }
        DataType::Interval(_) => {
            let values = arrow::compute::cast(
                &array,
                &<IntervalMonthDayNanoType as arrow::datatypes::ArrowPrimitiveType>::DATA_TYPE,
            )?;
            let values = values.as_primitive::<IntervalMonthDayNanoType>().clone();
            Ok(Box::new(move |row| {
                let IntervalMonthDayNano { months, days, nanoseconds } = values.value(row);
                Ok((months.into(), midnight(days.into())?.saturating_add(nanoseconds / 1000)))
            }))
        }
        other => fail!(Request, "{} is not an interval", super::spark_name(other)),
    }
}

fn scaled(count: i64, factor: f64) -> Result<i64> {
    let product = count as f64 * factor;
    let exact = || count.checked_mul(factor as i64).filter(|_| factor.fract() == 0.0).unwrap_or(product.round() as i64);
    (product.abs() < 9e18).then(exact).ok_or_else(out_of_range)
}

fn add_interval(call: &Call) -> Result<ArrayRef> {
    let intervals = intervals(call, 1)?;
    if *call.gives == DataType::Date32 {
        return on_days::<Date32Type>(call, |day, row| match intervals(row)? {
            (months, micros) if micros % DAY == 0 => Ok(Some(add_months(day, months)? + micros / DAY)),
            _ => fail!(Data, "this interval has a time of day; cast the date to TIMESTAMP first"),
        });
    }
    let (times, zone) = (micros(&call.args[0])?, Zone::of(call.gives)?);
    let times = call.column(&times);
    call.each::<Micros>(|row| {
        intervals(row).and_then(|(months, micros)| zone.add(times.at(row), months, micros)).map(Some)
    })
}

fn make_timestamp(call: &Call) -> Result<ArrayRef> {
    let (parts, seconds) =
        ([0, 1, 2, 3, 4].map(|position| call.int(position)), cast(&call.args[5], &DataType::Decimal128(16, 6), false)?);
    let seconds = call.column(seconds.as_primitive::<Decimal128Type>());
    call.each::<Micros>(|row| {
        let ([year, month, day, hour, minute], micros) = (parts.map(|part| part.at(row)), seconds.at(row) as i64);
        let date = || NaiveDate::from_ymd_opt(year.try_into().ok()?, month.try_into().ok()?, day.try_into().ok()?);
        match date().filter(|_| (0..24).contains(&hour) && (0..60).contains(&minute) && (0..=MINUTE).contains(&micros))
        {
            Some(date) => Ok(Some(days(date) * DAY + hour * HOUR + minute * MINUTE + micros)),
            None => fail!(Data, "there is no time {year}-{month}-{day} {hour}:{minute}:{}", micros / SECOND),
        }
    })
}

fn in_zones(call: &Call, change: impl Fn(Zone, i64) -> i64) -> Result<ArrayRef> {
    let (times, mut zones) = (micros(&call.args[0])?, remembering(call, 1, zone::Zone::required));
    let times = call.column(&times);
    call.each::<Micros>(|row| Ok(Some(change(zones(row)?, times.at(row)))))
}

fn sequence_type(types: &[DataType]) -> Result<DataType> {
    match (&types[0], &types[2]) {
        (bounds, step) if bounds.is_integer() && (step.is_integer() || step.is_null()) => {
            widest([bounds.clone(), step.clone()]).map(list_of)
        }
        (
            DataType::Date32 | DataType::Timestamp(..),
            DataType::Interval(_) | DataType::Duration(_) | DataType::Null,
        ) => Ok(list_of(types[0].clone())),
        _ => fail!(Request, "it takes integers, or dates or timestamps and an interval"),
    }
}

/// A step of the type of NULL stands for none: one, or one day, towards the end.
fn sequence(call: &Call) -> Result<ArrayRef> {
    let (kind, has_step) = (call.args[0].data_type(), !call.args[2].data_type().is_null());
    let counted = if kind.is_integer() { DataType::Int64 } else { widest([kind.clone(), timestamp(None)])? };
    let number = |position| {
        Ok::<_, Error>(
            arrow::compute::cast(&cast(&call.full(position)?, &counted, false)?, &DataType::Int64)?
                .as_primitive::<Int64Type>()
                .clone(),
        )
    };
    let (starts, ends, zone, present) =
        (number(0)?, number(1)?, Zone::of(kind)?, call.present(if has_step { 3 } else { 2 }));
    let steps: Intervals = match (has_step, kind.is_integer()) {
        (true, true) => {
            let steps = number(2)?;
            Box::new(move |row| Ok((0i64, steps.value(row))))
        }
        (true, false) => intervals(call, 2)?,
        (false, is_integer) => {
            let (starts, ends, one) = (starts.clone(), ends.clone(), if is_integer { 1 } else { DAY });
            Box::new(move |row| Ok((0i64, if starts.value(row) <= ends.value(row) { one } else { -one })))
        }
    };
    let (offsets, nulls, values) = lists(call.rows, |row, out: &mut Vec<i64>| {
        if !present(row) {
            return Ok(false);
        }
        let (start, end, (months, micros)) = (starts.value(row), ends.value(row), steps(row)?);
        let (distance, shortest) =
            (i128::from(end) - i128::from(start), i128::from(months) * 28 * i128::from(DAY) + i128::from(micros));
        if distance != 0 && distance.signum() != shortest.signum() {
            fail!(Data, "the step does not lead from the start to the end");
        }
        let most = distance.checked_div(shortest).map_or(0, |count| count + i128::from(!kind.is_integer()));
        for count in 0..=length(most)? as i64 {
            let value = match kind.is_integer() {
                true => start.wrapping_add(micros.wrapping_mul(count)),
                false => zone.add(start, months * count, micros.saturating_mul(count))?,
            };
            out.extend(Some(value).filter(|value| (start.min(end)..=start.max(end)).contains(value)));
        }
        Ok(true)
    })?;
    let values = Int64Array::from(values);
    match kind.is_integer() {
        true => list(offsets, nulls, Arc::new(values)),
        false => list(offsets, nulls, Arc::new(values.reinterpret_cast::<Micros>().with_data_type(counted))),
    }
}
