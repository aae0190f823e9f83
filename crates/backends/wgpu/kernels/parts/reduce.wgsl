// Sums and maxima over the workgroup. Every thread calls them, and every thread gets the result.

#each r REDUCTIONS
var<workgroup> parts$r: array<$TYPE, THREADS>;

fn combine$r(a: $TYPE, b: $TYPE) -> $TYPE {
    return $COMBINE;
}

#if SUBGROUPS
fn $NAME(t: u32, value: $TYPE) -> $TYPE {
    let part = $SUBGROUP(value);
    if t % subgroup_width == 0u {
        parts$r[t / subgroup_width] = part;
    }
    workgroupBarrier();
    var total = $IDENTITY;
    for (var i = t % subgroup_width; i * subgroup_width < THREADS; i += subgroup_width) {
        total = combine$r(total, parts$r[i]);
    }
    workgroupBarrier();
    return $SUBGROUP(total);
}
#else
var<workgroup> totals$r: array<$TYPE, 16>;

fn $NAME(t: u32, value: $TYPE) -> $TYPE {
    parts$r[t] = value;
    workgroupBarrier();
    if t < 16u {
        var part = value;
        for (var i = t + 16u; i < THREADS; i += 16u) {
            part = combine$r(part, parts$r[i]);
        }
        totals$r[t] = part;
    }
    workgroupBarrier();
    var total = totals$r[0];
    for (var i = 1u; i < 16u; i++) {
        total = combine$r(total, totals$r[i]);
    }
    return total;
}
#end
#end
